"""Tiny checkpoints of many families, with random weights, as transformers itself writes them."""

import copy

import torch
import transformers
from safetensors.torch import load_file, save_file

SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "num_attention_heads": 4,
    "intermediate_size": 192,
    "vocab_size": 301,  # which vLLM pads
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 32}
ROUTED = {"num_experts_per_tok": 2}
LOCAL_EXPERTS = GROUPED | ROUTED | {"num_local_experts": 4}
QWEN_EXPERTS = GROUPED | ROUTED | {"num_experts": 4, "moe_intermediate_size": 64}
SHARED_EXPERTS = ROUTED | {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "moe_intermediate_size": 64,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
}
LATENT = SHARED_EXPERTS | {"num_key_value_heads": 4, "q_lora_rank": 32}
LLAMA4 = LOCAL_EXPERTS | {"num_experts_per_tok": 1, "intermediate_size_mlp": 256}
DELTA_NET = GROUPED | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
GATED_EXPERTS = QWEN_EXPERTS | {"shared_expert_intermediate_size": 96, "moe_intermediate_size": 32}
GEMMA4 = GROUPED | {
    "layer_types": ["sliding_attention", "full_attention"],
    "global_head_dim": 64,
    "vocab_size_per_layer_input": 301,
    "hidden_size_per_layer_input": 16,
}
DENSE = {
    "llama": GROUPED | {"tie_word_embeddings": True},
    "mistral": GROUPED | {"num_key_value_heads": 1},  # both ranks of tp 2 hold that head
    "ministral": GROUPED,
    "ministral3": GROUPED,
    "granite": GROUPED | {"attention_bias": True, "mlp_bias": True},
    "smollm3": GROUPED,
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "gemma": GROUPED,
    "gemma2": GROUPED,
    "gemma3_text": GROUPED,
    "gemma4_text": GEMMA4,
    "gemma4_text-reusing": GEMMA4
    | {"num_hidden_layers": 4, "layer_types": GEMMA4["layer_types"] * 2}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4_text-keys": GEMMA4
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    "olmo2": {"num_key_value_heads": 2},
    "olmo3": {"num_key_value_heads": 2},
    "stablelm": {"num_key_value_heads": 2, "use_qkv_bias": True},
    "starcoder2": {"num_key_value_heads": 2},
    "phi": {},
    "phi3": {"num_key_value_heads": 2},
    "glm": GROUPED,
    "glm4": GROUPED,
    "cohere": {"num_key_value_heads": 2},
    "cohere2": {"num_key_value_heads": 2},
    "gpt2": {},  # stored transposed
    "gpt_bigcode": {},
    "gptj": {"rotary_dim": 16},
    "gpt_neox": {},  # q, k and v alternate by head
    "bloom": {},
    "falcon": {},
    "falcon-grouped": {"new_decoder_architecture": True, "num_kv_heads": 2},
    "falcon-rw": {"multi_query": False, "parallel_attn": False, "bias": True, "alibi": True},
    "opt": {"ffn_dim": 192, "word_embed_proj_dim": 128},
    "opt-narrow": {"ffn_dim": 192, "word_embed_proj_dim": 64, "do_layer_norm_before": False},
    "mamba2": {"num_heads": 8, "head_dim": 32, "n_groups": 2, "state_size": 16},  # -exp(A_log)
}
WITH_EXPERTS = {
    "mixtral": LOCAL_EXPERTS,
    "phimoe": LOCAL_EXPERTS | {"attention_bias": True, "lm_head_bias": True},
    "minimax_m2": LOCAL_EXPERTS
    | {"rotary_dim": 16, "scoring_func": "sigmoid", "use_routing_bias": True},
    "granitemoe": LOCAL_EXPERTS,
    "qwen2_moe": GATED_EXPERTS,
    "qwen3_moe": QWEN_EXPERTS,
    "qwen3_next": GATED_EXPERTS | DELTA_NET,
    "olmoe": ROUTED | {"num_experts": 4},
    "glm4_moe": GROUPED | SHARED_EXPERTS,
    "deepseek_v2": LATENT | {"q_lora_rank": None, "topk_method": "greedy"},
    "deepseek_v3": LATENT,
    "gpt_oss": LOCAL_EXPERTS | {"head_dim": 64},
    "llama4_text": LLAMA4,
}

TOWER = {"hidden_size": 64, "intermediate_size": 96, "patch_size": 4}
CLIP = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
QWEN_TOWER = TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 128}
QWEN3_TOWER = QWEN_TOWER | {"num_position_embeddings": 9}
DEEPSTACK = QWEN3_TOWER | {"deepstack_visual_indexes": [0]}
PROJECTED = dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 96)
GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}


def wrapped(text, vision, **own):
    return own | {"text_config": SIZES | text, "vision_config": vision}


def mrope(*sections, **more):
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": list(sections)}
    return GROUPED | {"rope_parameters": rope | more}


QWEN3_5 = DELTA_NET | mrope(2, 1, 1, partial_rotary_factor=0.25)
WITH_TOWERS = {
    "llava": wrapped(GROUPED | {"model_type": "llama"}, CLIP, vision_feature_layer=-1),
    "gemma3": wrapped(GROUPED, CLIP | {"vision_use_head": False}, mm_tokens_per_image=4),
    "gemma4": wrapped(
        GEMMA4 | GEMMA4_EXPERTS,
        CLIP | {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 8},
    ),
    "mistral3": wrapped(
        GROUPED | {"model_type": "mistral"}, CLIP | {"head_dim": 32}, tie_word_embeddings=False
    ),
    "llama4": wrapped(LLAMA4, CLIP | PROJECTED | {"intermediate_size": 256}),
    "qwen2_5_vl": wrapped(mrope(8, 4, 4), QWEN_TOWER | {"fullatt_block_indexes": [1]}),
    "qwen3_vl": wrapped(mrope(8, 4, 4), DEEPSTACK),
    "qwen3_vl_moe": wrapped(
        mrope(8, 4, 4) | QWEN_EXPERTS | {"moe_intermediate_size": 32, "norm_topk_prob": True},
        DEEPSTACK,
    ),
    "qwen3_5": wrapped(QWEN3_5, QWEN3_TOWER),
    "qwen3_5_moe": wrapped(GATED_EXPERTS | QWEN3_5, QWEN3_TOWER),
}
FAMILIES = DENSE | WITH_EXPERTS | WITH_TOWERS
EXPERT_PARALLEL = ["qwen3_moe", "granitemoe", "deepseek_v3", "gpt_oss", "llama4_text"]
IN_CI = ["llama", "qwen2", "gpt2", "mixtral", *EXPERT_PARALLEL]


def build(family, seed=0, dtype=torch.bfloat16, **changes):
    """What follows a hyphen in `family` names a variant of the type."""
    torch.manual_seed(seed)
    sizes, auto = SIZES, transformers.AutoModelForCausalLM
    if family in WITH_TOWERS:
        sizes, auto = {}, transformers.AutoModelForImageTextToText
    settings = copy.deepcopy(sizes | FAMILIES[family] | changes)
    config = transformers.AutoConfig.for_model(family.partition("-")[0], **settings)
    model = auto.from_config(config, dtype=dtype).eval()
    with torch.no_grad():
        # Zero biases and norms of one would hide a mix-up.
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor.normal_(std=0.3)
    return model


def as_published(family, name, tensor):
    """vLLM knows only that form."""
    if family in ("llava", "gemma3"):
        name = name.replace("vision_tower.", "vision_tower.vision_model.")
    if family == "qwen3_vl_moe" and ".experts." in name:
        tensor = tensor.mT.contiguous()
    return name, tensor


def save(family, model, folder):
    model.save_pretrained(folder)
    path = folder / "model.safetensors"
    tensors = dict(as_published(family, *item) for item in load_file(path).items())
    save_file(tensors, path, {"format": "pt"})
    return folder


def write(family, folder, **options):
    return save(family, build(family, **options), folder)
