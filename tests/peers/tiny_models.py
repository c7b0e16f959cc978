"""Small models of random weights that transformers itself writes."""

import torch
import transformers

SIZES = {
    "num_hidden_layers": 3,
    "hidden_size": 48,
    "num_attention_heads": 6,
    "intermediate_size": 72,
    "vocab_size": 101,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 12}
KINDS = {
    "llama": ("llama", GROUPED),
    "llama-tied": ("llama", GROUPED | {"tie_word_embeddings": True}),
    "llama-biases": ("llama", GROUPED | {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", GROUPED),
    "qwen2": ("qwen2", GROUPED),
    "glm": ("glm", GROUPED),
    "neox": ("gpt_neox", {}),
    "neox-sequential": ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False}),
}


def scramble(parameters):
    """Fresh models have zero biases and norms of one, which would hide a mix-up."""
    with torch.no_grad():
        for parameter in parameters:
            parameter.normal_(std=0.3)


def tiny_model(kind, folder):
    """The live model, which is also saved in `folder`."""
    model_type, settings = KINDS[kind]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    scramble(model.parameters())
    model.save_pretrained(folder)
    return model
