"""Jobs' `call`s, which run in a rank of engine_worker.py."""

import socket
import struct
import warnings
from pathlib import Path

from engine_worker import create, digests, marking_empty_memory
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.reload import (
    finalize_layerwise_reload,
    initialize_layerwise_reload,
)
from vllm.model_executor.model_loader.reload.inplace import reload_weights


def bytes_read_by(*processes):
    """As the kernel counts them, from the page cache too."""
    return sum(int(Path(f"/proc/{pid}/io").read_text().split()[1]) for pid in processes)


def listener_of(path):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return struct.unpack("3i", credentials)[0]


def counting_reads(job, config):
    """Also gives what this process and a `server` read meanwhile, and the warnings."""
    processes = ["self", listener_of(job["server"])] if "server" in job else ["self"]
    with marking_empty_memory(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader, model = create(config)
        before = bytes_read_by(*processes)
        loader.load_weights(model, config.model_config)
        read = bytes_read_by(*processes) - before
    said = [str(warning.message) for warning in caught]
    return {"parameters": digests(model), "read": read, "warnings": said}


def reloading(job, config):
    with marking_empty_memory():
        model = get_model_loader(config.load_config).load_model(config, config.model_config)
        reload_weights(config, model, None, job.get("second"), True)
    return {"parameters": digests(model)}


def drafting(job, config):
    """Loads the draft model of speculative decoding."""
    draft, loader = (
        config.speculative_config.draft_model_config,
        get_model_loader(config.load_config),
    )
    with marking_empty_memory():
        model = loader.create_model(config, draft)
        loader.load_weights(model, draft)
    return {"parameters": digests(model)}


def meddling(job, config):
    """The engine computes on some weights, and on a parameter that it has only just copied to."""

    def meddle(weights):
        for name, weight in sorted(weights, key=lambda item: item[0]):
            if "down_proj" in name:
                weight = weight.flip(0) * 3
            elif name == "model.norm.weight":
                weight = weight + model.model.layers[0].self_attn.qkv_proj.weight[-1]
            yield name, weight

    with marking_empty_memory():
        loader, model = create(config)
        load_weights = model.load_weights
        model.load_weights = lambda weights: load_weights(meddle(weights))
        loader.load_weights(model, config.model_config)
    return {"parameters": digests(model)}


def layer_by_layer(job, config):
    """As when vLLM quantises during a load: it tries each copy on the meta device, keeps the
    weights, and processes each layer once it has all of them."""
    with marking_empty_memory():
        loader = get_model_loader(config.load_config)
        model = loader.load_model(config, config.model_config)
        config.model_config.model = job["second"]
        initialize_layerwise_reload(model)
        loader.load_weights(model, config.model_config)
        finalize_layerwise_reload(model, config.model_config)
    return {"parameters": digests(model)}
