"""Tiny checkpoints of many families, with random weights, as transformers itself writes them."""

import torch
import transformers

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
DENSE = {
    "llama": GROUPED | {"tie_word_embeddings": True},
    "mistral": GROUPED | {"num_key_value_heads": 1},  # both ranks of tp 2 hold that head
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "gemma2": GROUPED,
    "gemma3_text": GROUPED,
    "phi3": {"num_key_value_heads": 2},
    "glm4": GROUPED,
    "cohere": {"num_key_value_heads": 2},
    "gpt2": {},  # stored transposed
    "gpt_neox": {},  # q, k and v alternate by head
    "bloom": {},
    "falcon": {},
    "opt": {"ffn_dim": 192, "word_embed_proj_dim": 128},
    "mamba2": {"num_heads": 8, "head_dim": 32, "n_groups": 2, "state_size": 16},  # -exp(A_log)
}
WITH_EXPERTS = {
    "mixtral": LOCAL_EXPERTS,
    "granitemoe": LOCAL_EXPERTS,
    "qwen2_moe": QWEN_EXPERTS | {"shared_expert_intermediate_size": 64},
    "qwen3_moe": QWEN_EXPERTS,
    "olmoe": ROUTED | {"num_experts": 4},
    "glm4_moe": GROUPED | SHARED_EXPERTS,
    "deepseek_v3": SHARED_EXPERTS | {"num_key_value_heads": 4, "q_lora_rank": 32},
    "gpt_oss": LOCAL_EXPERTS | {"head_dim": 64},
    "llama4_text": LOCAL_EXPERTS | {"num_experts_per_tok": 1, "intermediate_size_mlp": 256},
}
FAMILIES = DENSE | WITH_EXPERTS


def build(family, seed=0, dtype=torch.bfloat16, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    with torch.no_grad():
        for parameter in model.parameters():  # zero biases and norms of one would hide a mix-up
            parameter.normal_(std=0.3)
    return model


def write(family, folder, **options):
    build(family, **options).save_pretrained(folder)
    return folder
