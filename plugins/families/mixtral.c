/* Mixtral. */
#include "mixtral.h"

static const ldr_family families[] = {{"mixtral", "$model_type == 'mixtral'", &mixtral}};

LDR_LINEAGE("mixtral", "Mixtral", families);
