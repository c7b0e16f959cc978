"""Fills a tensor that PyTorch allocated, and checks that both keep working in one process.

usage: with_pytorch.py LIBLOADER MODEL [DEVICE]     (exits with 77 if PyTorch has no GPU)

It calls loader.h through ctypes, so it needs no package of ours built for this Python.
"""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_char_p, c_int64, c_size_t, c_uint64, c_void_p

SKIPPED = 77
NAME = b"layers.0.attn.qkv.weight"


class Error(ctypes.Structure):
    _fields_ = (("status", ctypes.c_int), ("message", ctypes.c_char * 4092))


class Tensor(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("dtype", c_char_p), ("shape", ctypes.POINTER(c_int64)))


class Destination(ctypes.Structure):
    _fields_ = (
        ("tensor", ctypes.POINTER(Tensor)),
        ("data", c_void_p),
        ("bytes", c_uint64),
        ("device", c_int64),
    )


def call(function, *arguments):
    error = Error()
    if function(*arguments, byref(error)) != 0:
        sys.exit(error.message.decode())


def fill(torch, library, model, device, tensor=None):
    library.ldr_model_tensors.restype = c_void_p
    library.ldr_tensors_find.restype = ctypes.POINTER(Tensor)
    described = library.ldr_tensors_find(c_void_p(library.ldr_model_tensors(model)), 0, NAME)
    if tensor is None:
        tensor = torch.empty(described.contents.shape[:2], dtype=torch.float16, device=device)
    ordinal = tensor.device.index if tensor.is_cuda else -1
    destination = Destination(described, tensor.data_ptr(), tensor.numel() * 2, ordinal)
    call(library.ldr_load_into, model, byref(destination), c_size_t(1), None, None, None)
    return tensor


def fills_during_a_capture(torch, library, model, filled) -> bool:
    """PyTorch raises an error if the other thread's calls end its capture."""
    again, counter = torch.zeros_like(filled), torch.zeros(1, device=filled.device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), ThreadPoolExecutor(1) as other_thread:
        counter += 1
        other_thread.submit(fill, torch, library, model, filled.device, again).result()
    graph.replay()
    return counter.item() == 1 and torch.equal(again, filled)


def main(library_path, model_path, device="cuda:0"):
    try:
        import torch
    except ImportError:
        print("skipped: PyTorch is not installed")
        return SKIPPED
    if device != "cpu" and not torch.cuda.is_available():
        print("skipped: PyTorch sees no GPU")
        return SKIPPED
    earlier = torch.arange(1000, device=device)
    library = ctypes.CDLL(library_path)
    options, model = c_void_p(), c_void_p()
    call(library.ldr_options_new, byref(options))
    call(library.ldr_options_set, options, b"dtype", b"fp16")
    call(library.ldr_open, model_path.encode(), options, byref(model))
    found, expected = fill(torch, library, model, device), fill(torch, library, model, "cpu")
    if found.is_cuda and not fills_during_a_capture(torch, library, model, found):
        sys.exit("a load and a graph capture disturbed each other")
    library.ldr_model_free(model)
    library.ldr_options_free(options)
    if not expected.any() or not torch.equal((found.float() * 2).cpu(), expected.float() * 2):
        sys.exit(f"the tensor on {device} differs from the one on the host")
    if earlier.sum().item() != 499500:
        sys.exit("a tensor of PyTorch's changed during the load")
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
