"""How each peer loads a model. Each gives tensors in memory of its own, never a mapped file."""

import os
from concurrent.futures import ThreadPoolExecutor

import torch


def safetensors(model, device, backend):
    from safetensors.torch import load_file

    tensors = load_file(f"{model}/model.safetensors", device, backend=backend).values()
    return [t.clone() for t in tensors] if (device, backend) == ("cpu", "mmap") else list(tensors)


def fastsafetensors(model, device, threads, block_mib, gds=False):
    from fastsafetensors import SafeTensorsFileLoader

    loader = SafeTensorsFileLoader(None, device, max_threads=threads, nogds=not gds)
    loader.add_filenames({0: [f"{model}/model.safetensors"]})
    buffers = loader.copy_files_to_device(max_copy_block_size=block_mib << 20)
    return [buffers.get_tensor(name) for name in loader.get_keys()]


def runai_model_streamer(model, device, threads):
    from runai_model_streamer import SafetensorsStreamer

    os.environ.update(RUNAI_STREAMER_CONCURRENCY=str(threads), RUNAI_STREAMER_MEMORY_LIMIT="-1")
    with SafetensorsStreamer() as streamer:
        streamer.stream_file(f"{model}/model.safetensors", owned=True)
        return [tensor.to(device) for _, tensor in streamer.get_tensors()]


def tensorizer(model, device, threads):
    from tensorizer import TensorDeserializer

    with TensorDeserializer(f"{model}/model.bin", device=device, num_readers=threads) as tensors:
        return list(tensors.values())


def instanttensor(model, device):
    from instanttensor import safe_open

    with safe_open(f"{model}/model.safetensors", framework="pt", device=device) as file:
        return [tensor for _, tensor in file.tensors()]


def pretrained(model, device, dtype):
    from transformers import AutoModelForCausalLM

    placement = {} if device == "cpu" else {"device_map": device}
    return AutoModelForCausalLM.from_pretrained(model, dtype=dtype, **placement)


def transformers(model, device):
    parameters = pretrained(model, device, torch.bfloat16).state_dict().values()
    return [tensor.clone() if device == "cpu" else tensor for tensor in parameters]


def transformers_cast(model, device):
    return list(pretrained(model, device, torch.float16).parameters())


def weightloader_cast(model, device):
    from weightloader.torch import from_pretrained

    return list(from_pretrained(model, dtype="fp16", device=device).parameters())


def peft_merge(model, device, adapter):
    from peft import PeftModel

    adapted = PeftModel.from_pretrained(pretrained(model, device, torch.float16), adapter)
    return list(adapted.merge_and_unload().parameters())


def pytorch_fused(model, device, one_pass, threads):
    """The fused layout in fp16: q, k and v joined, and every linear weight transposed."""
    from safetensors.torch import load_file

    stored = load_file(f"{model}/model.safetensors", device)

    def fuse(name):
        if not name.endswith("_proj.weight"):
            return stored[name].half()
        names = [name.replace("q_proj", f"{x}_proj") for x in "qkv"] if "q_proj" in name else [name]
        parts = [stored[part] for part in names]
        if not one_pass:
            return (torch.cat(parts) if len(parts) > 1 else parts[0]).half().t().contiguous()
        widths = [len(part) for part in parts]
        fused = torch.empty(parts[0].shape[1], sum(widths), dtype=torch.half, device=device)
        for block, part in zip(fused.split(widths, dim=1), parts, strict=True):
            block.copy_(part.t())
        return fused

    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(fuse, [n for n in stored if "k_proj" not in n and "v_proj" not in n]))
