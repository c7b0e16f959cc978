/* Shorthands for the families that llama.cpp knows. */
#ifndef PLUGINS_GGUF_H
#define PLUGINS_GGUF_H

/* clang-format off */

/* ---- In `layouts` ---- */

/* llama.cpp rotates adjacent rows in its architectures llama and granite. */
#define GGUF_Q_AND_K(order)                                        \
    {"gguf", "tensors: [{name: 'blk.{layer}.attn_q', roles: ['attn.q" order "']}," \
             "          {name: 'blk.{layer}.attn_k', roles: ['attn.k" order "']}]"}
#define GGUF_PAIRED GGUF_Q_AND_K(":paired")

/* ---- In `from_gguf` ---- */

#define GGUF_IS(architecture) "$general.architecture == '" architecture "'"
#define FROM_GGUF(condition, type, class) \
    {"model_type", condition " ? '" type "' : null"}, {"architectures.0", "'" class "ForCausalLM'"}
#define GGUF_WINDOW "$attention.sliding_window ? $attention.sliding_window : null"

/* ---- In `to_gguf` ---- */

#define TO_GGUF(architecture) {"general.architecture", "'" architecture "'"}
#define GGUF_EXPERTS {"expert_count", "experts"}, {"expert_used_count", "experts_per_token"}
#define GGUF_NO_BIAS {"_bias", "!_out_bias || refuse('llama.cpp has no attention_bias for this architecture')"}
/* Its architectures llama and granite also take a divisor for each frequency. */
#define GGUF_ANY_ROPE                                                                              \
    {"_rope", "(rope_scaling.rope_type ?? rope_scaling.type ?? 'linear') == 'linear'"              \
              ROPE_IS("yarn") ROPE_IS("dynamic") ROPE_IS("llama3") ROPE_IS("longrope")             \
              " || refuse('llama.cpp lacks its kind of rope scaling')"}
#define ROPE_IS(type) " || (rope_scaling.rope_type ?? rope_scaling.type) == '" type "'"

#define GGUF(name) .to_gguf = LDR_TABLE(name##_to_gguf), .from_gguf = LDR_TABLE(name##_from_gguf)

/* clang-format on */

#endif
