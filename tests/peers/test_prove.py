"""weightloader.prove: the built-in families give transformers' logits, and mistakes do not."""

import json
import shutil

import pytest
import tiny_families
import tiny_models
from conftest import ROOT
from sdk_support import run
from tiny_families import some_in_ci
from weightloader.prove import prove

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
LONG = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 3.0, 5.0]}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WINDOWS = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 2}
OLD_FALCON = {"new_decoder_architecture": False, "num_kv_heads": None}
NO_ROPE = {"no_rope_layers": [1, 0, 0, 1]}

# Settings under which a type runs other code.
VARIANTS = [
    ("ministral", {"rope_parameters": LLAMA3}),
    ("ministral", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    ("ministral3", {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}}),
    ("ministral", {"is_causal": False, "sliding_window": 3}),
    ("qwen3", {"rope_parameters": YARN, "original_max_position_embeddings": 64}),
    ("smollm3", NO_ROPE | {"use_sliding_window": True, "sliding_window": 3}),
    ("qwen3", WINDOWS),
    ("qwen2_moe", WINDOWS | {"norm_topk_prob": True}),
    ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 3, "norm_topk_prob": False}),
    ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    ("gemma3_text", {"use_bidirectional_attention": True, "sliding_window": 6}),
    ("gemma3_text", {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 2.0}),
    ("gemma4_text", {"final_logit_softcapping": 2.0}),
    ("gemma4_text", {"use_bidirectional_attention": "all", "sliding_window": 6}),
    ("olmo3", {"rope_scaling": YARN}),
    ("stablelm", {"use_parallel_residual": True, "qk_layernorm": False}),
    ("phi3", {"rope_parameters": LONG, "original_max_position_embeddings": 8}),
    ("phi3", {"sliding_window": 3}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ("gpt_bigcode", {"multi_query": False}),
    ("bloom", {"apply_residual_connection_post_layernorm": True, "num_attention_heads": 6}),
    ("falcon", OLD_FALCON),
    ("falcon", OLD_FALCON | {"multi_query": False, "parallel_attn": False, "alibi": True}),
    ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 10}),
    ("mixtral", {"sliding_window": 3}),
    ("minimax_m2", {"partial_rotary_factor": 0.5}),
    ("deepseek_v2", {"q_lora_rank": 12, "topk_method": "greedy", "norm_topk_prob": True}),
    ("deepseek_v3", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}}),
    ("deepseek_v3", {"rope_interleave": False, "rms_norm_eps": 0.1}),
    ("gpt_oss", {"swiglu_limit": 1.0}),
    ("llama4_text", NO_ROPE | {"moe_layers": [0, 3]}),
]


def assert_same(report):
    assert report["result"] == "same", report["runs"]
    assert [run["tp"] for run in report["runs"]][:2] == [1, 2]


@pytest.mark.parametrize("model_type", some_in_ci(tiny_families.TYPES))
def test_a_newer_type(model_type, tmp_path):
    tiny_families.write(model_type, tmp_path)
    assert_same(prove(tmp_path))


@pytest.mark.parametrize(("model_type", "changes"), some_in_ci(VARIANTS))
def test_other_settings(model_type, changes, tmp_path):
    tiny_families.write(model_type, tmp_path, **changes)
    assert_same(prove(tmp_path))


@pytest.mark.full
@pytest.mark.parametrize("kind", tiny_models.KINDS)
def test_an_older_type(kind, tmp_path):
    tiny_models.tiny_model(kind, tmp_path)
    assert_same(prove(tmp_path))


def built_with(folder, source, old, new):
    """A built-in plugin, after one change to it or to a header."""
    shutil.copytree(ROOT / "plugins", folder)
    shutil.copytree(ROOT / "sdk/include/loader", folder / "loader")
    changed = [path for path in folder.rglob("*.[ch]") if old in path.read_text()]
    assert changed
    for path in changed:
        path.write_text(path.read_text().replace(old, new))
    run("cc", "-shared", "-fPIC", "-I.", f"families/{source}", "-o", "planted.so", cwd=folder)
    return folder / "planted.so"


def renamed(path, renames):
    return f'LDR_LAYER "{path}"}}', f'LDR_LAYER "{path}", .rename = "{renames}"}}'


SAME, DIFFERENT, NOT_RUN = "same", "different", "not run"

# The change; what `plugins check` says of it, if anything; the result whole, and then at tp 2.
MISTAKES = {
    "gate and up swapped": (
        ('.when = "!sparse"', '.when = "!sparse", .rename = "gate_proj=up_proj up_proj=gate_proj"'),
        "warning: ffn.gate and ffn.up look swapped",
        [DIFFERENT],
    ),
    "k and v swapped": (
        renamed("self_attn", "k_proj=v_proj v_proj=k_proj"),
        "error: attn.k and attn.v look swapped",
        [DIFFERENT],
    ),
    "two norms swapped": (
        (
            '{&ldr_head_norms, LDR_LAYER "self_attn"}',
            '{&ldr_head_norms, LDR_LAYER "self_attn"},'
            '{&ldr_norm, LDR_LAYER "input_layernorm", .as = "ffn_norm"},'
            '{&ldr_norm, LDR_LAYER "post_attention_layernorm", .as = "attn_norm"}',
        ),
        "_norm look swapped",
        [DIFFERENT],
    ),
    "a square matrix transposed": (
        (
            'LDR_SPLIT_COLUMNS, LDR_WEIGHT_LINEAR, "heads"',
            'LDR_SPLIT_COLUMNS, LDR_WEIGHT_LINEAR | LDR_WEIGHT_TRANSPOSED, "heads"',
        ),
        "",
        [DIFFERENT],
    ),
    "a misspelt role": (
        ('.as = "ffn_norm"', '.as = "ffn_nrom"'),
        "ffn_nrom.weight looks misspelt",
        [NOT_RUN],
    ),
    "a head norm split": (
        ('"q_norm", "head_dim", .groups = "1",', '"q_norm", "head_dim", LDR_SPLIT_ROWS,'),
        "wrong part of layers.0.attn.norm.q.weight",
        [SAME, DIFFERENT, DIFFERENT],
    ),
    "an expert split on the wrong axis": (
        ('"hidden, expert_ffn", LDR_SPLIT_COLUMNS', '"hidden, expert_ffn", LDR_SPLIT_ROWS'),
        "wrong part of layers.1.experts.down.weight",
        [SAME, DIFFERENT, SAME],
    ),
    "a wrong description": (
        ('"!!$norm_topk_prob"', '"false"'),
        "",
        [DIFFERENT],
    ),
}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """It has dense layers and experts, head norms, and a square o_proj."""
    folder = tmp_path_factory.mktemp("qwen")
    tiny_families.write("qwen3_moe", folder, head_dim=12)
    return folder


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_planted_mistake_is_caught(loader, qwen, mistake, tmp_path):
    change, words, results = MISTAKES[mistake]
    plugin = built_with(tmp_path / "plugin", "qwen.c", *change)
    checked = loader("plugins", "check", plugin, qwen, status=None)
    assert words in checked.stderr
    assert checked.returncode == (1 if words and "warning" not in words else 0)
    assert [run["result"] for run in prove(qwen, plugin=plugin)["runs"]] == results


def test_an_unknown_description_is_not_run(qwen, tmp_path):
    plugin = built_with(tmp_path / "plugin", "qwen.c", "'softmax'", "'lottery'")
    (only,) = prove(qwen, plugin=plugin)["runs"]
    assert only["result"] == NOT_RUN
    assert "router_scores 'lottery'" in only["message"]


def test_a_model_that_transformers_lacks_is_not_run(qwen, tmp_path):
    model = shutil.copytree(qwen, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"model_type": "acme"}))
    plugin = built_with(tmp_path / "plugin", "qwen.c", "'qwen3_moe'", "'acme'")
    (only,) = prove(model, plugin=plugin)["runs"]
    assert only["result"] == NOT_RUN
    assert "transformers cannot run the model" in only["message"]


def test_what_a_run_cannot_show_is_noted(tmp_path):
    tiny_families.write("gemma3", tmp_path, sliding_window=64)
    towers, window = prove(tmp_path)["notes"]
    assert "only text was run" in towers
    assert "32 tokens do not pass the window of 64" in window
