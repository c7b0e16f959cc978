"""Has a real vLLM build and load models, and gives back their parameters.

vLLM runs in another process, in the environment that scripts/vllm-environment makes.
"""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "loader"
PYTHON = CACHE / "vllm" / "bin" / "python"
BUILD = Path(os.environ.get("LOADER_BUILD", HERE.parents[1] / "build")).resolve()

# These also keep vLLM off the network.
VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_DO_NOT_TRACK": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


def require_vllm():
    if not (CACHE / "vllm" / "installed-requirements.txt").exists():
        pytest.skip("vLLM is not installed: `make vllm-environment` does it, with micromamba")


def environment(**changes):
    """For a process of vLLM's. It finds the built package, and with it the plugin."""
    # Compiling vLLM's modules at every start would triple its time.
    kept = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    paths = os.pathsep.join(map(str, [BUILD / "python", HERE]))
    return kept | VARIABLES | {"PYTHONPATH": paths} | changes


def load_models(jobs, timeout=1800):
    """Runs `jobs`, a dictionary by label, and gives by label a list with a result for each rank.

    Jobs at tp 1 run before those at tp 2, which have new processes.
    A job has `model`, a folder, and may have:

        tp, pp     its ranks; rank = stage * tp + position
        args       more of vLLM's EngineArgs: dtype, enable_expert_parallel, load_format, ...
        env        variables that are set while it runs
        dump       a path with "{rank}" in it, where each rank saves its state as safetensors
        processed  true to take the parameters after vLLM has repacked them for its kernels
        call       "module:function", run as function(job, config) in place of all that

    A result is {"parameters": {name: {"dtype", "shape", "sha256"}}}, or {"error": traceback}.
    Memory that nothing wrote holds NaN or the largest integer, so equal loads have equal digests.
    """
    require_vllm()
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "jobs.json").write_text(json.dumps(jobs, default=str))
        finished = subprocess.run(
            [PYTHON, HERE / "engine_worker.py", folder],
            env=environment(VLLM_LOGGING_LEVEL="ERROR", OMP_NUM_THREADS="1"),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
            check=False,
        )
        assert finished.returncode == 0, finished.stdout[-8000:]
        return json.loads((Path(folder) / "results.json").read_text())


def needs(make_jobs):
    """Decorates a test. `make_jobs(stock, **parameters)` lists the jobs of its `results`."""

    def decorate(test):
        test.make_jobs = make_jobs
        return test

    return decorate


def in_ci(cases, kept):
    """A test's parameters, of which CI runs only those in `kept`."""
    return [case if case in kept else pytest.param(case, marks=pytest.mark.full) for case in cases]


def ours(job, **extra):
    """The same job through the plugin, with `extra` as its configuration."""
    arguments = {"load_format": "weightloader", "model_loader_extra_config": extra}
    kept = {key: value for key, value in job.items() if key != "dump"}
    return kept | {"args": job.get("args", {}) | arguments}


def parameters(ranks):
    for result in ranks:
        assert "error" not in result, result["error"]
    return [result["parameters"] for result in ranks]


def error_of(ranks):
    return ranks[0]["error"].splitlines()[-1]
