/* Mixtral. */
#include "mixtral.h"
#include "../gguf.h"

/* clang-format off */
static const ldr_value layouts[] = {GGUF_PAIRED};
static const ldr_value mixtral_to_gguf[] = {
    TO_GGUF("llama"), GGUF_EXPERTS, GGUF_ANY_ROPE, {"attention.sliding_window", "sliding_window"}};
static const ldr_value mixtral_from_gguf[] = {
    FROM_GGUF(GGUF_IS("llama") " && $expert_count", "mixtral", "Mixtral"), {"sliding_window", GGUF_WINDOW}};

static const ldr_family families[] = {
    {"mixtral", "$model_type == 'mixtral'", &mixtral, .layouts = LDR_TABLE(layouts), GGUF(mixtral)}};
/* clang-format on */

LDR_LINEAGE("mixtral", "Mixtral", families);
