"""The Python package without PyTorch: options, errors, lifetimes, threads, forks and signals."""

import ctypes
import gc
import json
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from sdk_support import run, run_python, serving, weightloader


@pytest.fixture
def arrays(tmp_path):
    """A file of every dtype that numpy has, and what it holds."""
    values = np.random.default_rng(1).uniform(0, 100, (3, 5, 7))
    kinds = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "c8", "?"]
    tensors = {np.dtype(kind).name: values.astype(kind) for kind in kinds}
    tensors |= {"scalar": np.array(2.5, "f4"), "empty": np.zeros((4, 0), "f4")}
    save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors", tensors


def test_every_dtype_reaches_numpy_without_a_copy(arrays):
    path, expected = arrays
    weights = weightloader.load(path, layout="raw", device="cpu")
    assert set(weights) == set(expected)
    for name, tensor in weights.items():
        array = np.from_dlpack(tensor)
        np.testing.assert_array_equal(array, expected[name], strict=True)
        assert (tensor.shape, tensor.nbytes, tensor.device) == (array.shape, array.nbytes, "cpu")
        assert array.flags.writeable
        assert array.size == 0 or array.ctypes.data == tensor.data_ptr()
        assert np.from_dlpack(tensor.as_bytes()).tobytes() == expected[name].tobytes()


def test_dlpack_arguments(arrays):
    path, expected = arrays
    tensor = weightloader.load(path, layout="raw", device="cpu")["float32"]
    copy = np.from_dlpack(tensor, copy=True)
    assert copy.ctypes.data != tensor.data_ptr()
    np.testing.assert_array_equal(copy, expected["float32"])
    assert '"dltensor"' in repr(tensor.__dlpack__())
    assert '"dltensor_versioned"' in repr(tensor.__dlpack__(max_version=(1, 0)))
    with pytest.raises(BufferError, match="float32 is on cpu"):
        tensor.__dlpack__(dl_device=(2, 0))
    with pytest.raises(TypeError, match="address in this process"):
        pickle.dumps(tensor)

    locked = weightloader.Tensor(**vars(tensor) | {"read_only": True})
    assert not np.from_dlpack(locked).flags.writeable


def is_mapped(address):
    lines = Path("/proc/self/maps").read_text().splitlines()
    ranges = (line.split()[0].split("-") for line in lines)
    return any(int(low, 16) <= address < int(high, 16) for low, high in ranges)


def test_an_array_outlives_the_mapping_and_then_frees_the_memory(smollm):
    weights = weightloader.load(smollm, device="cpu", dtype="fp16")
    array = np.from_dlpack(weights["embedding"])
    expected, address, gone = array[:64].copy(), array.ctypes.data, weakref.ref(weights)
    unconsumed = [weights["lm_head"].__dlpack__(max_version=v) for v in (None, (1, 0))]
    del weights
    gc.collect()
    assert gone() is None
    np.testing.assert_array_equal(array[:64], expected)
    del array
    assert is_mapped(address)
    del unconsumed
    assert not is_mapped(address)


def test_a_deleter_runs_without_the_gil(smollm):
    tensor = weightloader.load(smollm, device="cpu")["embedding"]
    address, capsule = tensor.data_ptr(), tensor.__dlpack__(max_version=(1, 0))
    del tensor
    api, used = ctypes.pythonapi, b"used_dltensor_versioned"
    api.PyCapsule_GetPointer.restype = ctypes.c_void_p
    managed = api.PyCapsule_GetPointer(ctypes.py_object(capsule), b"dltensor_versioned")
    api.PyCapsule_SetName(ctypes.py_object(capsule), used)
    deleter = ctypes.c_void_p.from_address(managed + 16).value
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(deleter)(managed)  # such a call releases the GIL
    del capsule
    assert not is_mapped(address)


def test_reports_are_the_commands(smollm, loader):
    budgets = {0: "200MiB", 1: 200 << 20}
    plan = weightloader.plan(smollm, max_memory=budgets, dtype=np.float16, peft=True, lora=None)
    flags = ("--max-memory", "0=200MiB,1=200MiB", "--dtype", "fp16", "--peft")
    assert plan == loader.json("plan", smollm, *flags)
    summary = weightloader.summary(smollm, config={"loader": {"tp": 3}}, input_shape=(2, 8))
    assert summary == loader.json("summary", smollm, "--tp", 3, "--input-shape", "2,8")


def test_one_process_holds_every_rank(smollm):
    whole = weightloader.load(smollm, device="cpu", dtype="fp16")
    split = weightloader.load(smollm, device="cpu", dtype="fp16", tp=3)
    assert (split.ranks, split.rank, whole["lm_head"].alias_of) == ([0, 1, 2], 0, "embedding")
    name = "layers.7.ffn.down.weight"
    pieces = [np.from_dlpack(split.of_rank(rank)[name]) for rank in split.ranks]
    np.testing.assert_array_equal(np.concatenate(pieces), np.from_dlpack(whole[name]))
    with pytest.raises(KeyError, match="rank 3 was not loaded"):
        split.of_rank(3)


def test_errors_and_warnings_carry_the_librarys_message(arrays, tmp_path):
    path, _ = arrays
    with pytest.raises(FileNotFoundError, match="absent") as caught:
        weightloader.load(tmp_path / "absent")
    assert isinstance(caught.value, weightloader.NotFoundError)
    with pytest.raises(weightloader.UsageError, match="did you mean dtype"):
        weightloader.load(path, dtyp="fp16")
    with pytest.raises(weightloader.UsageError, match="NUL"):
        weightloader.load(path, lora="a\0b")
    with pytest.raises(weightloader.DeniedError):
        weightloader.load(path, layout="raw", root=[Path(__file__).parent])
    with pytest.warns(weightloader.LoaderWarning, match="raw") as warned:
        weightloader.load(path, device="cpu")
    assert [warning.filename for warning in warned] == [__file__]
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(weightloader.ModelError, match="truncated"):
        weightloader.load(path, layout="raw")


def test_progress_reports_and_cancels(smollm):
    seen = []
    weightloader.load(smollm, device="cpu", progress=lambda *figures: seen.append(figures))
    assert seen == sorted(seen)
    assert seen[0][0] == 0 < seen[-1][0] == seen[-1][1]
    with pytest.raises(weightloader.CancelledError):
        weightloader.load(smollm, device="cpu", progress=lambda done, total: False)
    with pytest.raises(ZeroDivisionError):  # in the last report, when all is read
        weightloader.load(smollm, device="cpu", progress=lambda done, total: 1 / (total - done))


def test_threads_load_at_once(smollm):
    def last_layer(_):
        weights = weightloader.load(smollm, device="cpu")
        return np.from_dlpack(weights["layers.29.attn.qkv.weight"].as_bytes()).tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(last_layer, range(4))) == {last_layer(None)}


def test_attaching_shares_memory_that_outlives_the_server(arrays, loader, tmp_path):
    path, expected = arrays
    with serving(loader.path, tmp_path / "s", tmp_path):
        first, second = (
            weightloader.load(path, layout="raw", device="cpu", server=tmp_path / "s") for _ in "12"
        )
    assert "server" in first.info
    np.from_dlpack(first["int32"])[:] = 0
    np.testing.assert_array_equal(np.from_dlpack(second["int32"]), expected["int32"])
    with pytest.raises(weightloader.LoaderError, match=str(tmp_path / "s")):
        weightloader.load(path, server=tmp_path / "s")


PRELUDE = """
import json, os, signal, sys, threading, zlib
import numpy as np, weightloader
def load(**options):
    return weightloader.load(sys.argv[1], device="cpu", **options)
def checksum(weights):
    return zlib.crc32(np.from_dlpack(weights["layers.3.ffn.up.weight"].as_bytes()))
"""


def test_a_fork_after_a_load_is_harmless(smollm):
    script = """
weights = load()
before = checksum(weights)
if os.fork() == 0:
    same = checksum(weights) == checksum(load()) == before
    np.from_dlpack(weights["layers.3.ffn.up.weight"].as_bytes())[:] = 0
    del weights
    sys.exit(0 if same else 1)  # through the interpreter's and the C library's exit
print(json.dumps([os.wait()[1], checksum(weights) == checksum(load()) == before]))
assert "torch" not in sys.modules
"""
    assert json.loads(run_python("-c", PRELUDE + script, smollm)) == [0, True]


def test_ctrl_c_stops_a_load_that_has_released_the_gil(smollm):
    # The other thread can only signal while the load does not hold the GIL.
    script = """
sys.setswitchinterval(1000)
started, reports = threading.Event(), []
def interrupt():
    started.wait()
    os.kill(os.getpid(), signal.SIGINT)
def progress(done, total):
    reports.append(done / total)
    started.set()
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=interrupt).start()
try:
    load(dtype="fp32", threads=1, progress=progress)
except KeyboardInterrupt:
    print(max(reports) < 1, checksum(load()) != 0)
"""
    assert run_python("-c", PRELUDE + script, smollm).split() == ["True", "True"]


def test_the_interpreter_exits_over_live_arrays_and_a_running_load(smollm):
    script = """
kept = [np.from_dlpack(load()["embedding"].as_bytes())]
kept.append(kept)
started = threading.Event()
def forever():
    while True:
        load(dtype="fp32", progress=lambda done, total: started.set())
threading.Thread(target=forever, daemon=True).start()
started.wait()
print("leaving")
"""
    assert run_python("-c", PRELUDE + script, smollm) == "leaving\n"


def test_tensors_on_simulated_gpus_say_where_they_are(arrays, loader, build_dir, tmp_path):
    if not (build_dir / "simulator" / "libcuda.so.1").exists():
        pytest.skip("the simulated driver is not built")
    script = """
import ctypes, sys, weightloader
from sdk_support import serving
def show(**options):
    tensor = weightloader.load(sys.argv[1], layout="raw", device=1, **options)["float32"]
    capsule = tensor.__dlpack__(stream=1, max_version=(1, 0))
    get = ctypes.pythonapi.PyCapsule_GetPointer
    get.restype = ctypes.c_void_p
    managed = get(ctypes.py_object(capsule), b"dltensor_versioned")
    flags, data = (ctypes.c_uint64 * 2).from_address(managed + 24)
    print(tensor.device, *(ctypes.c_int * 2).from_address(managed + 40), flags)
    assert data == tensor.data_ptr()
show()
with serving(sys.argv[2], sys.argv[3] + "/s", sys.argv[3]):
    show(server=sys.argv[3] + "/s")
"""
    here = Path(__file__).parent
    simulate = (here.parent / "gpu" / "simulate", "1GiB,1GiB")
    arguments = (sys.executable, "-c", script, arrays[0], loader.path, tmp_path)
    variables = {"LOADER_BUILD": build_dir, "PYTHONPATH": f"{build_dir / 'python'}:{here}"}
    assert run(*simulate, *arguments, env=variables) == "cuda:1 2 1 0\ncuda:1 2 1 1\n"
