"""Files that PyTorch and DeepSpeed really write load to the bits that their own readers give."""

import argparse
import collections
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

DTYPES = """float64 float32 float16 bfloat16 complex64 int64 int32 int16 int8 uint8 uint16 uint32
    uint64 bool float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz"""


class Tagged(torch.Tensor):
    pass


def flatten(value, path=()):
    if isinstance(value, torch.Tensor):
        return {".".join(map(str, path)) or "tensor": value}
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    found = {}
    for key, item in value.items() if isinstance(value, dict) else ():
        found |= flatten(item, (*path, key))
    return found


def bits(tensor):
    dense = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
    return tensor.dtype, tuple(tensor.shape), dense.view(torch.uint8).tolist()


def assert_loads_as(loader, path, out, expected):
    loader("export", path, "--layout", "raw", "--out", out)
    found = load_file(out / "model.safetensors")
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert bits(found[name]) == bits(tensor), name


def varied_state(legacy):
    torch.manual_seed(0)
    block = torch.randn(3, 4, 5, 6)
    layer = torch.nn.Linear(5, 3)
    optimizer = torch.optim.Adam(layer.parameters())
    layer(torch.ones(5)).sum().backward()
    optimizer.step()
    annotated = torch.nn.Parameter(torch.randn(2, 3))
    annotated.note = "saved with its state"
    dtypes = {name: (torch.rand(3, 5) * 9).to(getattr(torch, name)).T for name in DTYPES.split()}
    if legacy:  # torch.load cannot read these back from a legacy file
        newer = ("uint16", "uint32", "uint64", "float8")
        dtypes = {name: tensor for name, tensor in dtypes.items() if not name.startswith(newer)}
    return {
        "views": [
            block,
            block.permute(3, 1, 0, 2),
            block[1:, ::2, 1:4, ::3],
            block.contiguous(memory_format=torch.channels_last),
            block[2, 1, :, 3],
            block[1, 2, 3, 4],
            block[0, 0, :, :1].expand(2, 5, 7),
            block[:, :0],
            block.flatten().unfold(0, 7, 3),
        ],
        "dtypes": dtypes,
        "state_dict": layer.state_dict(),
        "parameters": (*layer.parameters(), annotated, block[0].as_subclass(Tagged)),
        "optimizer": optimizer.state_dict(),
        "by_default": collections.defaultdict(list, {"é\n": [block[0, 0]], 7: block[1, 1]}),
        "others": [argparse.Namespace(rate=0.1), {1, 2}, b"\xff", 10**30, 1j, "x" * 70000, None],
    }


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("legacy", [False, True], ids=["zip", "legacy"])
def test_torch_save(loader, tmp_path, protocol, legacy):
    path = tmp_path / "state.pt"
    torch.save(
        varied_state(legacy),
        path,
        pickle_protocol=protocol,
        _use_new_zipfile_serialization=not legacy,
    )
    assert_loads_as(loader, path, tmp_path / "out", flatten(torch.load(path, weights_only=False)))


def test_torch_save_packed_again_with_deflate(loader, tmp_path):
    state, path = varied_state(legacy=False), tmp_path / "packed.pt"
    torch.save(state, tmp_path / "state.pt")
    with (
        zipfile.ZipFile(tmp_path / "state.pt") as stored,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in stored.namelist():
            packed.writestr(name, stored.read(name))
    assert_loads_as(loader, path, tmp_path / "out", flatten(state))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: torch.nn.Linear(2, 2), "state_dict()"),
        (lambda: {"w": torch.eye(3).to_sparse()}, "w is a sparse tensor"),
        (lambda: {"w": torch.empty(3, device="meta")}, "w is a tensor on the meta device"),
        (lambda: {"w": torch.tensor([1j]).conj().imag}, "w is a negated"),
        (lambda: {"w": torch.zeros(2, dtype=torch.complex128)}, "complex128"),
    ],
)
def test_what_has_no_plain_bytes_is_refused(loader, tmp_path, make, words):
    torch.save(make(), tmp_path / "state.pt")
    assert words in loader(tmp_path / "state.pt", "--layout", "raw", status=1).stderr


@pytest.fixture(scope="module")
def zero_runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("zero")
    writer = Path(__file__).with_name("write_zero.py")
    subprocess.run([sys.executable, writer, root, "2", "3"], check=True, timeout=600)
    return root


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero_gives_the_bits_of_zero_to_fp32(loader, zero_runs, tmp_path, stage, ranks, precision):
    folder = zero_runs / f"stage{stage}-{precision}-{ranks}"
    expected = torch.load(f"{folder}.pt")
    if stage == 1:
        # This stage does not list its frozen parameters, so zero_to_fp32 loses them.
        states = torch.load(folder / "global_step1/mp_rank_00_model_states.pt", weights_only=False)
        expected = {k: v for k, v in states["module"].items() if k.startswith("frozen.")} | expected
    assert {"head.weight", "frozen.weight", "offset"} <= expected.keys()
    assert_loads_as(loader, folder, tmp_path, expected)


def test_zero_summary_counts_frozen_and_partitioned_parameters(loader, zero_runs):
    folder = zero_runs / "stage3-fp32-3"
    sizes = {name: tensor.numel() for name, tensor in torch.load(f"{folder}.pt").items()}
    del sizes["head.weight"]  # tied, so it counts once
    summary = loader.json("summary", folder, "--layout", "raw")
    assert summary["total_params"] == sum(sizes.values())
    assert summary["params_per_device"] == sum(-(-size // 3) for size in sizes.values())
    assert summary["trainable_params"] == sum(
        size for name, size in sizes.items() if not name.startswith(("frozen", "offset", "steps"))
    )
