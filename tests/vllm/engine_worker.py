"""vLLM's side of engine.load_models. It imports vLLM once, then forks the ranks of each split."""

import contextlib
import hashlib
import importlib
import json
import multiprocessing
import multiprocessing.connection
import os
import sys
import traceback
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models import registry
from vllm.utils.torch_utils import set_default_torch_dtype

# vLLM would start another Python to look at each architecture.
registry._run_in_subprocess = lambda inspect: inspect()
# As its own CPU worker does.
torch.accelerator.empty_cache = lambda: None


def split_of(job):
    return job.get("tp", 1), job.get("pp", 1)


def configure(job):
    tp, pp = split_of(job)
    defaults = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 32}
    return EngineArgs(
        model=job["model"],
        tensor_parallel_size=tp,
        pipeline_parallel_size=pp,
        use_tqdm_on_load=False,
        **defaults | job.get("args", {}),
    ).create_engine_config()


def join(config, rank, rendezvous):
    parallel = config.parallel_config
    os.environ["VLLM_DIST_IDENT"] = str(os.getppid())  # names the memory that ranks share
    with set_current_vllm_config(config):
        init_distributed_environment(
            parallel.world_size, rank, f"file://{rendezvous}", rank, "gloo"
        )
        ensure_model_parallel_initialized(
            parallel.tensor_parallel_size, parallel.pipeline_parallel_size
        )


@contextlib.contextmanager
def marking_empty_memory():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def using(config):
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        yield


def create(config):
    """The loader, and a model that it has yet to load."""
    loader = get_model_loader(config.load_config)
    torch.manual_seed(0)
    return loader, loader.create_model(config, config.model_config)


def digests(model):
    def describe(tensor):
        raw = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
        dtype = str(tensor.dtype).removeprefix("torch.")
        return {"dtype": dtype, "shape": tensor.shape, "sha256": hashlib.sha256(raw).hexdigest()}

    return {name: describe(parameter) for name, parameter in model.named_parameters()}


def load(job, config):
    with marking_empty_memory():
        if job.get("processed"):
            model = get_model_loader(config.load_config).load_model(config, config.model_config)
        else:
            loader, model = create(config)
            loader.load_weights(model, config.model_config)
    if dump := job.get("dump", "").format(rank=torch.distributed.get_rank()):
        state = dict(model.named_buffers()) | dict(model.named_parameters())
        save_file({name: item.detach().contiguous().clone() for name, item in state.items()}, dump)
    return {"parameters": digests(model), "dump": dump}


def run_job(job, config):
    function = load
    if "call" in job:
        module, name = job["call"].split(":")
        function = getattr(importlib.import_module(module), name)
    try:
        with using(config), mock.patch.dict(os.environ, job.get("env", {})):
            return function(job, config)
    except Exception:
        return {"error": traceback.format_exc()}


def run_rank(rank, work, folder):
    """`work` has (job, config) by label, all with one split."""
    # vLLM makes the experts' group only if the model that it starts with has experts.
    first = max((config for _, config in work.values()), key=lambda c: c.model_config.is_moe)
    join(first, rank, folder / "rendezvous")
    results = {label: run_job(job, config) for label, (job, config) in work.items()}
    (folder / f"{rank}.json").write_text(json.dumps(results))


def run_to_the_end(ranks):
    for process in ranks:
        process.start()
    while running := [process for process in ranks if process.exitcode != 0]:
        if any(process.exitcode for process in running):
            for process in running:
                process.kill()
            sys.exit("a rank failed")
        multiprocessing.connection.wait([process.sentinel for process in running])


def run_split(work, count, folder):
    folder.mkdir()
    fork = multiprocessing.get_context("fork")
    run_to_the_end([fork.Process(target=run_rank, args=(i, work, folder)) for i in range(count)])
    by_rank = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(count)]
    return {label: [results[label] for results in by_rank] for label in work}


def main(folder):
    results, splits = {}, {}
    for label, job in json.loads((folder / "jobs.json").read_text()).items():
        tp, pp = split_of(job)
        try:
            config = configure(job)
        except Exception:
            results[label] = [{"error": traceback.format_exc()}] * (tp * pp)
        else:
            splits.setdefault((tp, pp), {})[label] = job, config
    for (tp, pp), work in sorted(splits.items()):
        results |= run_split(work, tp * pp, folder / f"{tp}x{pp}")
    (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
