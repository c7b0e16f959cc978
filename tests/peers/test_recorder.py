"""The recorder, against the same engine code on the tensors that safetensors reads."""

import copy
import json
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sdk_support import run_python, serving, weightloader
from weightloader.torch import Recorder, _slices, iter_tensors

SIDE = 8
MATRIX_BYTES = SIDE * SIDE * 2


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("recorder") / "model.safetensors"
    tensors = {name: torch.randn(SIDE, SIDE).bfloat16() for name in "ab"}
    tensors["stack"] = torch.randn(4, 6, SIDE).bfloat16()
    tensors["fp8"] = torch.randn(SIDE, SIDE).to(torch.float8_e4m3fn)
    tensors["integers"] = torch.arange(SIDE * SIDE, dtype=torch.int32).view(SIDE, SIDE)
    tensors["scale"] = torch.tensor(0.75)
    tensors["empty"] = torch.empty(0, SIDE)
    save_file(tensors, path)
    return path


def make_engine():
    engine = torch.nn.Module()
    dtypes = {"x": torch.bfloat16, "y": torch.bfloat16, "wide": torch.float32, "bytes": torch.uint8}
    for name, dtype in dtypes.items():
        tensor = torch.full((SIDE, SIDE), 7, dtype=dtype)
        engine.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
    return engine


def assert_same_bits(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    as_bytes = [item.contiguous().view(-1).view(torch.uint8) for item in (found, expected)]
    assert torch.equal(*as_bytes)


def compare(checkpoint, load, **options):
    """Runs `load(engine, weights)` on real tensors and on stand-ins; gives the bytes read."""
    expected, found = make_engine(), make_engine()
    load(expected, {name: tensor.clone() for name, tensor in load_file(checkpoint).items()})
    with Recorder(found, strict=False) as recorder:
        load(found, dict(recorder.stand_ins(checkpoint, **options)))
    for name, parameter in expected.named_parameters():
        assert type(found.get_parameter(name)) is torch.nn.Parameter
        assert_same_bits(found.get_parameter(name), parameter)
    return recorder.report["bytes_read"]


# Engine code in which `e` is the engine and `w` its weights, with the share of a matrix that the
# recorder may read for it.
LAZY = {
    "e.x.data.copy_(w['a'])": 1,
    "e.x.data[:4].copy_(w['a'].narrow(0, 4, 4))": 0.5,
    "e.x[2:4] = w['a'].chunk(4)[1]": 0.25,
    "e.x[:4] = w['a'].t().contiguous().t()[4:]": 0.5,
    "e.x[:4] = w['a'].clone()[4:].detach().to(torch.bfloat16)": 0.5,
    "e.x.T[:6] = w['stack'].transpose(1, 2).reshape(32, 6)[8:16].T": 3,
    "e.x[:6] = w['stack'].transpose(1, 2).contiguous()[1].T": 0.75,
    "e.x[:6] = w['stack'].unbind()[2]": 0.75,
    "e.x[np.int64(1)] = w['a'][np.int64(2)]": 0.125,
    "e.x.copy_(w['a'][3])": 0.125,
    "e.wide[:4] = w['a'][:4]": 0.5,
    "e.bytes[:4] = w['fp8'].view(torch.uint8)[:4]": 0.25,
    "e.x[:4] = w['a'][:4]; e.x[4:].fill_(0)": 0.5,
    "e.x[:0] = w['empty']; e.wide[0, 0] = w['scale']": 1 / 32,
    "torch.empty(8, 8, device='meta').copy_(w['a'])": 0,
}
COMPUTING = [
    "e.x.copy_(w['a'] * 2 + w['b'])",
    "e.x.copy_(torch.cat([w['a'][:4], w['b'][4:]]))",
    "e.x.copy_(w['a'][[1, 0, 3, 2, 5, 4, 7, 6]])",
    "e.x[[1, 0]] = w['a'][:2]",
    "e.wide.copy_(w['a'].half())",
    "e.wide.copy_(w['fp8']); e.x.copy_(w['integers'])",
    "e.wide.copy_(w['a'].view(torch.float16))",
    "e.bytes.copy_(w['a'].view(torch.uint8)[:, 3:11])",
    "e.wide.fill_(w['scale'].item())",
    "e.wide.copy_(torch.tensor(w['integers'].tolist()))",
    "e.wide.copy_(torch.from_numpy(w['integers'].T.numpy()))",
    "e.x.copy_(torch.nn.functional.pad(w['a'][:5], (0, 0, 0, 3)))",
    "e.x.copy_(w['a'].T.contiguous().as_strided((8, 8), (1, 7)))",
    "e.x.copy_(w['a'].T.contiguous().view(-1).view(8, 8))",
    "e.x.copy_(copy.deepcopy(w['a']))",
    "e.x.data.as_subclass(Doubling).copy_(w['a']); e.y.data.as_subclass(Doubling)[1:] = w['b'][1:]",
    # It changes a weight: views follow, and clones and earlier copies do not.
    "v = w['a'].T; w['a'].mul_(2); e.x.copy_(v)",
    "c = w['a'].clone(); w['a'][0] = 1; e.x.copy_(c); e.y.copy_(w['a'])",
    "c = w['a'].T.contiguous(); v = c[2:]; c += 1; e.x[2:] = v; e.y.copy_(w['a'])",
    "e.x.copy_(w['a']); w['a'].zero_(); e.y.copy_(w['a'])",
    "v = w['a'][:2]; v.t_(); e.x[:, :2] = v; e.y.copy_(w['a'])",
    "v = w['a'].unsqueeze(0); v.squeeze_(0); e.x[: v.ndim] = v.narrow(0, 1, v.shape[0] - 6)",
    "v = w['a'].narrow(0, 0, 8); v.t_(); e.x.copy_(v.unbind()[1]); e.y.copy_(w['a'])",
    "v = w['a']; v.data = w['b'][:2]; e.x[: v.shape[0]] = v",
    "v = w['a']; u = v[:1]; v.data = w['b'].float(); e.wide.copy_(v); e.x[:1] = u",
    "w['a'].copy_(w['b']); e.x.copy_(w['a'].data)",
    "torch.add(w['b'], 1, out=w['a']); e.x.copy_(w['a'])",
    # It keeps a weight.
    "e.x.data = w['a']",
    "e.x = torch.nn.Parameter(w['a'].T, requires_grad=False)",
]
USING_A_PARAMETER = [
    "e.x.copy_(w['a']); e.y.copy_(e.x)",
    "e.x.copy_(w['a']); e.x.data.copy_(-torch.exp(e.x.float()))",
    "v = e.x[2]; e.x.copy_(w['a']); e.y[0] = v",
    "e.x.copy_(w['a']); e.x.mul_(3)",
    "e.x.copy_(w['a']); e.x[3].zero_()",
    "e.x.copy_(w['a']); e.x[3, 3] = 0",
    "e.x.copy_(w['a']); e.y.copy_(torch.stack([e.x, w['b']]).sum(0))",
    "e.x.copy_(w['a']); e.y.copy_(torch.add(w['b'], other=e.x))",
    "e.x.copy_(w['a']); e.y.copy_(e.x.T.reshape(-1).view(8, 8))",
    "e.x.copy_(w['a']); e.y.copy_(torch.tensor(e.x.tolist()))",
    "e.wide.copy_(w['a']); e.y.copy_(torch.tensor(e.wide.numpy().copy()))",
    "e.x.copy_(w['a']); e.x.data_ptr(); e.y.copy_(torch.from_dlpack(torch.to_dlpack(e.x[1:]))[0])",
    "e.x.copy_(w['a']); e.x.data = torch.zeros_like(e.x)",
    "i = torch.zeros((), dtype=torch.int32); i.copy_(w['integers'][0, 3]); e.x[i:] = w['a'][3:]",
    "t = torch.empty(8, 8); t.copy_(w['a']); e.x.copy_(t); del t",
    "torch.empty(8, 8).copy_(w['a']); e.wide.copy_(torch.full((8, 8), 2.0))",
    # The later of two copies wins.
    "e.x.copy_(w['b']); e.x.copy_(w['a'])",
    "e.x.copy_(w['b']); e.y.copy_(w['a']); e.x[2:5, 1:] = w['a'][:3, :7]; e.x[4] = w['b'][0]",
    "[e.x[i].copy_(w['a'][i]) for i in range(8)]; e.x[1, 1] = w['b'][0, 0]; e.y.copy_(e.x)",
]


class Doubling(torch.Tensor):
    """Changes what is copied into it, as a tensor that quantises would."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.copy_, torch.Tensor.__setitem__):
            args = *args[:-1], args[-1] * 2
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})


def engine_code(text):
    return lambda engine, weights: exec(
        text, {"e": engine, "w": weights, **globals(), "copy": copy, "np": np}
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("code", LAZY)
def test_views_read_only_their_own_bytes(code, mode, checkpoint):
    with mode():
        assert compare(checkpoint, engine_code(code)) <= LAZY[code] * MATRIX_BYTES


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("code", COMPUTING)
def test_an_engine_may_compute_on_a_weight(code, mode, checkpoint):
    with mode():
        compare(checkpoint, engine_code(code))


@pytest.mark.parametrize("code", USING_A_PARAMETER)
def test_an_engine_may_use_a_parameter_in_mid_load(code, checkpoint):
    compare(checkpoint, engine_code(code))


def test_copies_wait_for_the_end_of_the_block(checkpoint):
    engine = make_engine()
    unwatched = engine.wide.numpy()
    with Recorder(engine, strict=False) as recorder:
        engine.wide.copy_(dict(recorder.stand_ins(checkpoint))["a"])
        assert (unwatched == 7).all()
    assert_same_bits(engine.wide, load_file(checkpoint)["a"].float())


def random_step(tensor, chance):
    axis, other = (chance.randrange(tensor.dim()) for _ in range(2))
    start = chance.randrange(tensor.shape[axis])
    steps = [
        lambda: tensor.transpose(axis, other),
        lambda: tensor.narrow(axis, start, tensor.shape[axis] - start),
        lambda: tensor.narrow(axis - tensor.dim(), -start - 1, 1),
        lambda: tensor[..., ::2],
        lambda: tensor.unsqueeze(axis).expand(*tensor.shape[:axis], 2, *tensor.shape[axis:]),
        lambda: tensor.flatten(min(axis, other), max(axis, other)),
        lambda: tensor.chunk(2, axis)[-1],
        lambda: tensor.unsqueeze(0),
        lambda: tensor.unbind()[-1] if tensor.dim() > 1 else tensor,
        tensor.contiguous,
        tensor.clone,
    ]
    return chance.choice(steps)()


def test_random_chains_of_views_and_clones(checkpoint):
    def copies(weights):
        chance = random.Random(1)
        for _ in range(400):
            tensor = weights()["stack"]
            for _ in range(chance.randrange(6)):
                tensor = random_step(tensor, chance)
            into = torch.empty(tensor.shape, dtype=chance.choice([torch.bfloat16, torch.float16]))
            strides = [tensor.stride(axis) for axis, size in enumerate(tensor.size()) if size > 1]
            yield into.copy_(tensor), (tensor.shape, strides, tensor.storage_offset())

    stored = load_file(checkpoint)
    with Recorder(torch.nn.Module()) as recorder:
        found = list(copies(lambda: dict(recorder.stand_ins(checkpoint, "stack".__eq__))))
    for ours, theirs in zip(found, copies(lambda: stored), strict=True):
        assert_same_bits(ours[0], theirs[0])
        assert ours[1] == theirs[1]


def test_other_threads_get_the_same_values(checkpoint):
    def load(engine, weights):
        engine.x.copy_(weights["a"])
        engine.y.copy_(weights["a"])

        def work(row):
            assert threading.current_thread() is not threading.main_thread()
            engine.x[row].copy_(weights["b"][row])
            engine.wide[row].copy_(engine.y[row] + weights["b"][row])

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(work, range(6)))

    compare(checkpoint, load)


@pytest.mark.parametrize(
    "code",
    [
        "e.x.copy_(w['stack'])",
        "w['a'].narrow(0, 6, 3)",
        "w['a'].narrow(2, 0, 1)",
        "w['a'].T.view(-1)",
    ],
)
def test_an_engines_mistake_raises_as_it_does_on_real_tensors(code, checkpoint):
    with pytest.raises((RuntimeError, IndexError)) as expected:
        engine_code(code)(make_engine(), load_file(checkpoint))
    with pytest.raises(expected.type), Recorder(engine := make_engine()) as recorder:
        engine_code(code)(engine, dict(recorder.stand_ins(checkpoint)))


def test_an_overflow_is_an_error_unless_it_is_allowed(tmp_path):
    save_file({"a": torch.full((SIDE,), 1e9)}, path := tmp_path / "model.safetensors")
    load = engine_code("e.wide.view(torch.float16)[0, :8] = w['a']")
    with pytest.raises(weightloader.ModelError, match="a overflows float16"):
        compare(path, load)
    with pytest.warns(weightloader.LoaderWarning, match="a overflows float16"):
        compare(path, load, allow_overflow=True)


def test_what_nothing_filled_is_named(checkpoint):
    def record(code, **options):
        engine = make_engine()
        engine.tied = engine.x
        with Recorder(engine, **options) as recorder:
            engine_code(code)(engine, dict(recorder.stand_ins(checkpoint)))
        return [(gap.name, gap.written, gap.even) for gap in recorder.gaps]

    partial = "e.x[:4] = w['a'][:4]; e.x[1:3] = w['a'][:2]; e.y[:, :2] = w['b'][:, :2]"
    with pytest.raises(
        weightloader.ModelError, match=r"filled x \(64 of its 128 bytes\), y .*, wide"
    ):
        record(partial)
    gaps = record(partial, optional=["wide", "b*"], strict=False)
    assert gaps == [("x", 64, False), ("y", 32, True)]
    padded = "e.tied[:5] = w['a'][:5]; e.x[5:].fill_(0); e.y[::2] = w['a'][:4]; e.y[1::2] = 0"
    assert record(f"{padded}; e.wide.copy_(w['a'] + 1); e.bytes.data = e.bytes + 1") == []


@pytest.mark.parametrize(
    "code",
    [
        "torch.nn.init.constant_(e.wide, 1)",
        "torch.nn.init.normal_(e.wide[:3])",
        "torch.nn.init.uniform_(e.wide[2:])",
        "torch.nn.init.kaiming_uniform_(e.wide)",
        "torch.ops.aten.copy_.default(e.wide[1], w['a'][0] * 2)",
        "e.wide[np.int64(3)] = w['a'][0]",
        "e.wide[np.int32(3), 2:] = 1",
    ],
)
def test_what_counts_as_filled_is_what_changed(code, checkpoint):
    engine = make_engine()
    with Recorder(engine, strict=False) as recorder:
        engine_code(code)(engine, dict(recorder.stand_ins(checkpoint)))
    written = {gap.name: gap.written for gap in recorder.gaps}.get("wide", engine.wide.nbytes)
    assert written == engine.wide[engine.wide != 7].nbytes


def test_a_decoded_weight_is_rounded_to_its_own_dtype_before_a_cast(tmp_path):
    values, scale = torch.randn(SIDE, SIDE).to(torch.float8_e4m3fn), torch.tensor([[0.3]])
    save_file({"a.weight": values, "a.weight_scale_inv": scale}, tmp_path / "model.safetensors")
    method = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config = {"torch_dtype": "bfloat16", "quantization_config": method}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with Recorder(engine := make_engine(), strict=False) as recorder:
        engine.wide.copy_(dict(recorder.stand_ins(tmp_path, dequantize=True))["a.weight"])
    assert_same_bits(engine.wide, (values.float() * scale).bfloat16().float())


def test_a_restart_through_the_server_reads_no_weights(checkpoint, loader_binary, tmp_path):
    load = engine_code("e.x.copy_(w['a'].T); e.wide[:4] = w['b'][4:]; e.y.copy_(w['a'] * w['b'])")
    socket = tmp_path / "socket"
    with serving(loader_binary, socket, checkpoint.parent):
        assert compare(checkpoint, load, server=socket) > 0
        assert compare(checkpoint, load, server=socket) == 0
    with pytest.warns(weightloader.LoaderWarning, match="reading the files, as the server at"):
        assert compare(checkpoint, load, server=socket) > 0


def test_listing_needs_no_other_package(checkpoint):
    listed = weightloader.list_tensors(checkpoint)
    assert {name: entry.shape for name, entry in listed.items()} == {
        name: tuple(tensor.shape) for name, tensor in load_file(checkpoint).items()
    }
    assert (listed["fp8"].dtype, listed["a"].nbytes) == ("F8_E4M3", MATRIX_BYTES)
    code = f"import weightloader.vllm; print(len(weightloader.list_tensors('{checkpoint}')))"
    assert run_python("-S", "-c", code) == f"{len(listed)}\n"  # -S hides every installed package
    with pytest.raises(weightloader.UsageError, match="as stored"):
        weightloader.list_tensors(checkpoint, layout="fused")


def test_iteration_filters_and_holds_one_batch(checkpoint, monkeypatch):
    expected = load_file(checkpoint)
    found = dict(iter_tensors(checkpoint, lambda name: name != "b"))
    assert list(found) == sorted(set(expected) - {"b"})
    for name, tensor in found.items():
        assert_same_bits(tensor, expected[name])

    made, read_whole = [], _slices._read_whole

    def note_batch(*arguments):
        assert sum(tensor() is not None for tensor in made) <= 1  # the loop's own variable
        batch = read_whole(*arguments)
        assert len(batch) == 1 or sum(tensor.nbytes for _, tensor in batch) <= 2 * MATRIX_BYTES
        made.extend(weakref.ref(tensor) for _, tensor in batch)
        return batch

    monkeypatch.setattr(_slices, "_BATCH_BYTES", 2 * MATRIX_BYTES)
    monkeypatch.setattr(_slices, "_read_whole", note_batch)
    assert [name for name, _ in iter_tensors(checkpoint)] == sorted(expected)
