/* MiniMax-M2: Mixtral's experts with a routing correction, and norms over all of q and of k. */
#include "mixtral.h"

/* clang-format off */
static const ldr_value values[] = {
    {"sliding_window", "null"},
    {"rotary_dim",     "floor(head_dim * (_rope.partial_rotary_factor ?? $partial_rotary_factor ?? $rotary_dim / head_dim ?? 1))"},
    {"qk_norm",        "'wide'"},
    {"router_scores",  "'sigmoid'"},
};

/* Ranks divide them with the heads, and so must exchange their sums of squares. */
static const ldr_block_weight wide_norm_weights[] = {
    {"q", "q_norm", "heads * head_dim",    LDR_SPLIT_ROWS,   .groups = "heads"},
    {"k", "k_norm", "kv_heads * head_dim", LDR_SPLIT_SHARED, .groups = "kv_heads"},
};
static const ldr_family_block wide_norms = {"attn.norm", "Attention", LDR_TABLE(wide_norm_weights)};

static const ldr_use uses[] = {{&wide_norms, LDR_LAYER "self_attn"}, ROUTING_CORRECTION("block_sparse_moe", 0)};

static const ldr_family families[] = {
    {"minimax_m2", "$model_type == 'minimax_m2'", &mixtral,
     .defaults = SIZES(200064, 3072, 1536, 62, 48, 196608) "head_dim: 128, rms_norm_eps: 1e-6, rope_theta: 5e6,"
                 "num_local_experts: 256, num_experts_per_tok: 8",
     .uses = LDR_TABLE(uses), .values = LDR_TABLE(values)},
};
/* clang-format on */

LDR_LINEAGE("minimax", "MiniMax-M2", families);
