"""Paddle reads and merges our files, and we read Paddle's."""

import json
import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

RUN_PADDLE = [sys.executable, Path(__file__).with_name("run_paddle.py")]
NUMPY_TYPES = {
    "F16": "f2", "BF16": "u2", "F32": "f4", "F64": "f8", "I64": "i8", "I8": "i1", "BOOL": "b1",
}  # fmt: skip
SHAPE = {"layers": 3, "hidden": 40, "heads": 8, "kv_heads": 2, "head_dim": 8, "ffn": 72}
VOCABULARY = 101


def read_arrays(path):
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    return {
        name: np.frombuffer(
            data[start:][slice(*entry["data_offsets"])], NUMPY_TYPES[entry["dtype"]]
        ).reshape(entry["shape"])
        for name, entry in header.items()
    }


def assert_same(found, expected):
    assert sorted(found) == sorted(expected)
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], err_msg=name, strict=True)


@pytest.fixture
def load_raw(loader, tmp_path):
    def load(path):
        loader("export", path, "--layout", "raw", "--out", tmp_path / "raw", "--force")
        return read_arrays(tmp_path / "raw" / "model.safetensors")

    return load


def as_paddle_holds_it(hf, tp):
    """The parameters in the order that a model creates them, after a merge of tp ranks."""
    padding = -VOCABULARY % tp
    repeats = max(1, tp // SHAPE["kv_heads"])
    linears, norms = [], []
    for layer in range(SHAPE["layers"]):
        at = f"model.layers.{layer}"
        norms += [hf[f"{at}.{n}_layernorm.weight"] for n in ("input", "post_attention")]
        for name in "qkvo":
            weight = hf[f"{at}.self_attn.{name}_proj.weight"]
            if name in "kv":
                heads = weight.reshape(SHAPE["kv_heads"], SHAPE["head_dim"], -1)
                weight = heads.repeat(repeats, axis=0).reshape(-1, SHAPE["hidden"])
            linears.append(weight)
        linears += [hf[f"{at}.mlp.{name}_proj.weight"] for name in ("gate", "up", "down")]
    norms.append(hf["model.norm.weight"])
    if "lm_head.weight" in hf:
        linears.append(np.pad(hf["lm_head.weight"], ((0, padding), (0, 0))))
    return (
        {"embedding_0.w_0": np.pad(hf["model.embed_tokens.weight"], ((0, padding), (0, 0)))}
        | {f"linear_{i}.w_0": weight.T for i, weight in enumerate(linears)}
        | {f"layer_norm_{i}.w_0": weight for i, weight in enumerate(norms)}
    )


def test_paddle_loads_and_merges_our_files(loader, load_raw, build_dir, tmp_path):
    cases = [(0, 1, 1, 1), (0, 2, 2, 2), (1, 4, 3, 1), (1, 1, 1, 2)]
    prefixes = [tmp_path / f"set{i}" / "model" for i in range(len(cases))]
    for tied in (0, 1):
        sizes = [f"{k}={v}" for k, v in (SHAPE | {"vocab": VOCABULARY, "tied": tied}).items()]
        subprocess.run([build_dir / "bin/make-model", tmp_path / f"hf{tied}", *sizes], check=True)
    for prefix, (tied, tp, pp, dp) in zip(prefixes, cases, strict=True):
        degrees = ["--tp", tp, "--pp", pp, "--dp", dp]
        loader("export", tmp_path / f"hf{tied}", "--format", "paddle", "--out", prefix, *degrees)
    subprocess.run([*RUN_PADDLE, "merge", *prefixes], check=True, timeout=120)

    for prefix, (tied, tp, _, _) in zip(prefixes, cases, strict=True):
        hf = read_arrays(tmp_path / f"hf{tied}" / "model.safetensors")
        assert_same(np.load(f"{prefix}.npz"), as_paddle_holds_it(hf, tp))
        loader("export", prefix, "--layout", "hf", "--out", tmp_path / "back", "--force")
        assert_same(read_arrays(tmp_path / "back" / "model.safetensors"), hf)
        for name_map in prefix.parent.glob("*.loader.json"):
            name_map.unlink()
        assert_same(load_raw(prefix), np.load(f"{prefix}.npz"))


def run_two_ranks(*arguments):
    with socket.socket() as first, socket.socket() as second:
        first.bind(("127.0.0.1", 0))
        second.bind(("127.0.0.1", 0))
        endpoints = [f"127.0.0.1:{end.getsockname()[1]}" for end in (first, second)]
    shared = os.environ | {
        "PADDLE_DISTRI_BACKEND": "gloo",
        "GLOO_SOCKET_IFNAME": "lo",
        "PADDLE_TRAINERS_NUM": "2",
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "PADDLE_MASTER": endpoints[0],
    }
    ranks = [
        subprocess.Popen(
            [*RUN_PADDLE, "rank", *map(str, arguments)],
            env=shared | {"PADDLE_TRAINER_ID": str(rank), "PADDLE_CURRENT_ENDPOINT": endpoint},
        )
        for rank, endpoint in enumerate(endpoints)
    ]
    try:
        assert [rank.wait(timeout=120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


# Two ranks, because Paddle's gloo backend fails to connect the subgroups of four.
@pytest.mark.parametrize(("pp", "tp"), [(1, 2), (2, 1)])
def test_we_merge_what_save_for_auto_inference_wrote(load_raw, tmp_path, pp, tp):
    run_two_ranks(tmp_path / "set" / "model", 1, pp, tp)
    found = load_raw(tmp_path / "set" / "model")
    shapes = {"embedding_0.w_0": (0, (12, 4))}
    for stage in range(pp):
        for layer, weight, bias in (
            (f"layer_norm_{stage}", (4,), (4,)),
            (f"linear_{2 * stage}", (4, 6), (6,)),
            (f"linear_{2 * stage + 1}", (6, 4), (4,)),
        ):
            shapes[f"{layer}.w_0"] = (stage, weight)
            shapes[f"{layer}.b_0"] = (stage, bias)
    expected = {
        name: np.arange(np.prod(shape), dtype="float32").reshape(shape) + 1000 * stage
        for name, (stage, shape) in shapes.items()
    }
    assert_same(found, expected)


def test_we_read_what_paddle_save_wrote(load_raw, tmp_path):
    subprocess.run([*RUN_PADDLE, "save", tmp_path], check=True, timeout=120)
    files = sorted(tmp_path.glob("*.pdparams"))
    assert len(files) == 6
    for path in files:
        assert_same(load_raw(path), np.load(path.with_suffix(".npz")))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_any_mesh_merges(load_raw, tmp_path, protocol):
    """Pickled here in Paddle's form: it cuts only arrays over 1 GiB, and splits only one axis."""
    whole = np.arange(6 * 12 * 6, dtype="float32").reshape(6, 12, 6)
    mappings = {"a": [0, 1, -1], "b": [-1, 0, 1], "c": [1, -1, -1], "d": [-1, -1, -1]}
    mesh, group = [2, 6], [3, 1, 11, 0, 2, 10, 4, 9, 5, 8, 6, 7]
    for place, rank in enumerate(group):
        position = np.unravel_index(place, mesh)
        arrays = {"master_weights": {"a": whole}, "UnpackBigParamInfor@@": {}}
        for name, mapping in mappings.items():
            part = whole
            for axis, split in enumerate(mapping):
                part = part if split < 0 else np.split(part, mesh[split], axis)[position[split]]
            if name in "ac":
                arrays[name] = part.copy(order="F" if name == "c" else "C")
                continue
            slices = {f"{name}@@.{i}": cut for i, cut in enumerate(np.split(part.ravel(), [7, 20]))}
            arrays |= slices
            arrays["UnpackBigParamInfor@@"][name] = {"OriginShape": part.shape, "slices": [*slices]}
        attributes = {
            name: {"process_shape": mesh, "process_group": group, "dims_mapping": mapping}
            for name, mapping in mappings.items()
        }
        (tmp_path / f"m_dist{rank}.pdparams").write_bytes(pickle.dumps(arrays, protocol))
        (tmp_path / f"m_dist{rank}.pdattr").write_bytes(pickle.dumps(attributes, protocol))
    assert_same(load_raw(tmp_path / "m"), dict.fromkeys(mappings, whole))
