"""A tiny model of each newer type, with random weights, as transformers itself builds it.

Sizes differ from each other, so that a wrong axis shows, and settings are moved off their neutral
values, so that a description which ignores one gives other logits.
"""

import copy

import pytest
import torch
import transformers

SIZES = {
    "num_hidden_layers": 4,
    "hidden_size": 48,
    "num_attention_heads": 4,
    "vocab_size": 101,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
PLAIN = {"intermediate_size": 56, "num_key_value_heads": 2}
GROUPED = PLAIN | {"head_dim": 16}
WINDOW = {"sliding_window": 3}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"] * 2}
ROUTED = {"num_experts_per_tok": 2}
LOCAL_EXPERTS = GROUPED | ROUTED | {"num_local_experts": 6}
QWEN_EXPERTS = ROUTED | {"num_experts": 6, "moe_intermediate_size": 20}
QWEN_SHARED = QWEN_EXPERTS | {"shared_expert_intermediate_size": 28}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.0,
}
DEEPSEEK = ROUTED | {
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "moe_intermediate_size": 20,
    "first_k_dense_replace": 1,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
LATENT = DEEPSEEK | {
    "intermediate_size": 56,
    "num_key_value_heads": 4,
    "kv_lora_rank": 14,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 6,
    "v_head_dim": 9,
}
DELTA = GROUPED | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 6,
}
GEMMA3 = GROUPED | ALTERNATING | {"query_pre_attn_scalar": 10}
GEMMA4 = GROUPED | ALTERNATING | {"global_head_dim": 32, "vocab_size_per_layer_input": 101}
LLAMA4 = LOCAL_EXPERTS | {
    "intermediate_size_mlp": 72,
    "interleave_moe_layer_step": 2,
    "attention_chunk_size": 4,
    "floor_scale": 2,
}

TEXT_MODELS = {
    "ministral": GROUPED | ALTERNATING,
    "ministral3": GROUPED,
    "granite": PLAIN | GRANITE | {"attention_bias": True, "mlp_bias": True},
    "smollm3": PLAIN,
    "gemma": GROUPED,
    "gemma2": GEMMA3 | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA3,
    "gemma4_text": GEMMA4
    | {"hidden_size_per_layer_input": 6, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "qwen3": GROUPED | {"attention_bias": True},
    "olmo2": PLAIN,
    "olmo3": PLAIN | WINDOW,
    "cohere2": PLAIN | WINDOW,
    "stablelm": PLAIN | {"qk_layernorm": True, "use_qkv_bias": True, "partial_rotary_factor": 0.5},
    "starcoder2": PLAIN | WINDOW,
    "phi": PLAIN | {"qk_layernorm": True},
    "phi3": PLAIN | {"partial_rotary_factor": 0.5},
    "glm4": GROUPED,
    "gpt2": {"n_inner": 56, "n_positions": 33},
    "gpt_bigcode": {"n_inner": 56, "n_positions": 33},
    "gptj": {"n_inner": 56, "n_positions": 33, "rotary_dim": 4},
    "bloom": {},
    "falcon": {"new_decoder_architecture": True, "num_kv_heads": 2},
    "opt": {"ffn_dim": 56, "word_embed_proj_dim": 48, "max_position_embeddings": 33},
    "mixtral": LOCAL_EXPERTS,
    "phimoe": PLAIN | ROUTED | {"num_local_experts": 6, "lm_head_bias": True},
    "minimax_m2": LOCAL_EXPERTS,
    "qwen2_moe": PLAIN | QWEN_SHARED | {"mlp_only_layers": [1]},
    "qwen3_moe": GROUPED | QWEN_EXPERTS | {"decoder_sparse_step": 2, "norm_topk_prob": True},
    "olmoe": PLAIN | ROUTED | {"num_experts": 6, "clip_qkv": 1.5},
    "glm4_moe": GROUPED | DEEPSEEK | {"use_qk_norm": True, "attention_bias": True},
    "deepseek_v2": LATENT | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": LATENT | {"q_lora_rank": 12},
    "granitemoe": PLAIN | ROUTED | GRANITE | {"num_local_experts": 6},
    "gpt_oss": LOCAL_EXPERTS | WINDOW,
    "llama4_text": LLAMA4,
    "qwen3_next": DELTA | QWEN_SHARED,
}

TOWER = {
    "hidden_size": 8,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 2,
}
QWEN_TOWER = {
    "hidden_size": 8,
    "intermediate_size": 10,
    "depth": 2,
    "num_heads": 2,
    "patch_size": 2,
    "out_hidden_size": 48,
}
DEEP_TOWER = QWEN_TOWER | {"num_position_embeddings": 9, "deepstack_visual_indexes": [0]}


def _sections(*sections):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    return {"rope_parameters": rope}


# The text model's settings, then the tower's.
WITH_TOWERS = {
    "llava": (GROUPED | {"model_type": "llama"}, TOWER | {"model_type": "clip_vision_model"}),
    "gemma3": (GEMMA3, TOWER),
    "mistral3": (GROUPED | {"model_type": "mistral"}, TOWER | {"model_type": "pixtral"}),
    "llama4": (
        LLAMA4,
        TOWER | {"projector_input_dim": 10, "projector_output_dim": 10, "vision_output_dim": 10},
    ),
    "qwen2_5_vl": (PLAIN | _sections(2, 2, 2), QWEN_TOWER | {"fullatt_block_indexes": [1]}),
    "qwen3_vl": (GROUPED | _sections(4, 2, 2), DEEP_TOWER),
    "qwen3_vl_moe": (GROUPED | QWEN_EXPERTS | _sections(4, 2, 2), DEEP_TOWER),
    "qwen3_5": (DELTA | _sections(1, 1, 0), DEEP_TOWER),
    "qwen3_5_moe": (DELTA | QWEN_SHARED | _sections(1, 1, 0), DEEP_TOWER),
    "gemma4": (
        GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
        | {"num_global_key_value_heads": 1, "enable_moe_block": True, "top_k_experts": 2}
        | {"num_experts": 6, "moe_intermediate_size": 20},
        TOWER | {"num_key_value_heads": 2, "head_dim": 4, "position_embedding_size": 6},
    ),
}
TYPES = [*TEXT_MODELS, *WITH_TOWERS]
IN_CI = {"deepseek_v3", "gpt_oss", "qwen3_next", "gemma3", "mixtral", "gpt2"}


def some_in_ci(cases):
    """Marks all but a few types as `full`. A case is a type, or a tuple that starts with one."""
    rows = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [pytest.param(*row, marks=() if row[0] in IN_CI else pytest.mark.full) for row in rows]


def configuration(model_type, **changes):
    """`changes` are to the text model's settings."""
    if model_type in TEXT_MODELS:
        settings = SIZES | TEXT_MODELS[model_type] | changes
    else:
        text, tower = WITH_TOWERS[model_type]
        settings = {"text_config": SIZES | text | changes, "vision_config": tower}
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))


def auto_class(model_type):
    if model_type in WITH_TOWERS:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def build(model_type, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    config = configuration(model_type, **changes)
    model = auto_class(model_type).from_config(config, dtype=dtype).eval()
    with torch.no_grad():  # zero biases and norms of one would hide a mix-up
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor.normal_(std=0.3)
    return model


def write(model_type, folder, **options):
    """The live model, which is also saved in `folder`."""
    model = build(model_type, **options)
    model.save_pretrained(folder)
    return model
