"""Device maps against transformers and peft, and summaries against Lightning."""

import lightning
import peft
import pytest
from accelerate.utils import check_device_map
from fused_forward import TOKENS
from lightning.pytorch.utilities.model_summary import ModelSummary
from tiny_models import KINDS, tiny_model
from transformers import AutoModelForCausalLM
from transformers.integrations.accelerate import check_and_set_device_map

BUDGETS = "--max-memory=0=150KiB,1=100KiB,cpu=1GiB"


@pytest.mark.parametrize("kind", ["llama", "llama-tied", "neox", "glm"])
def test_transformers_accepts_the_device_map(loader, kind, tmp_path):
    model = tiny_model(kind, tmp_path)
    device_map = loader.json("plan", tmp_path, BUDGETS)["device_map"]
    assert set(device_map.values()) == {0, 1, "cpu"}
    assert check_and_set_device_map(device_map) == device_map
    check_device_map(model, device_map)
    assert set(device_map) - {"embed_out", "lm_head"} <= dict(model.named_modules()).keys()

    on_host = loader.json("plan", tmp_path, "--device=cpu")["device_map"]
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=on_host)
    assert loaded(TOKENS[None]).logits.equal(model(TOKENS[None]).logits)


@pytest.mark.parametrize("kind", ["llama", "neox"])
def test_peft_keys_name_modules(loader, kind, tmp_path):
    config = peft.LoraConfig(target_modules="all-linear")
    model = peft.get_peft_model(tiny_model(kind, tmp_path), config)
    device_map = loader.json("plan", tmp_path, BUDGETS, "--peft")["device_map"]
    assert device_map.pop("") == 0
    assert set(device_map) - dict(model.named_modules()).keys() <= {"base_model.model.embed_out"}
    check_device_map(model, device_map)


class Wrapper(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        for name, child in model.named_children():
            self.add_module(name, child)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("depth", [1, 3, -1])
def test_the_summary_is_lightnings(loader, kind, depth, tmp_path):
    theirs = ModelSummary(Wrapper(tiny_model(kind, tmp_path)), max_depth=depth)
    ours = loader.json("summary", tmp_path, f"--depth={depth}")
    assert ours["total_params"] == theirs.total_parameters
    assert ours["trainable_params"] == theirs.trainable_parameters
    rows = ours["rows"]
    assert [(row["name"], row["params"]) for row in rows] == list(
        zip(theirs.layer_names, theirs.param_nums, strict=True)
    )
    for row, name in zip(rows, theirs.layer_types, strict=True):
        assert row["type"] in (name, "Activation")
