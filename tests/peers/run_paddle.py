"""What test_paddle.py has Paddle do, in a process of its own since PyTorch is loaded in pytest's.

run_paddle.py merge PREFIX...        Paddle's merge of each set, to PREFIX.npz
run_paddle.py rank PREFIX DP PP TP   one rank of save_for_auto_inference
run_paddle.py save FOLDER            files of paddle.save, and NAME.npz of what each holds
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import paddle


def merge(prefix):
    from paddle.distributed.auto_parallel.static.converter import Converter

    slices, attributes = {}, {}
    for rank in range(len(list(Path(prefix).parent.glob("*.pdparams")))):
        with open(f"{prefix}_dist{rank}.pdattr", "rb") as file:
            stated = pickle.load(file)
        tensors = paddle.load(f"{prefix}_dist{rank}.pdparams")
        assert tensors.keys() == stated.keys()
        for name, tensor in tensors.items():
            assert tensor.name == name and tensor.dtype == paddle.bfloat16
            assert attributes.setdefault(name, stated[name]) == stated[name]
            assert stated[name]["process_group"].index(rank) == len(slices.setdefault(name, []))
            slices[name].append(tensor.numpy())
    whole = {
        name: {"process_shape": [1], "process_group": [0], "dims_mapping": [-1] * arrays[0].ndim}
        for name, arrays in slices.items()
    }
    np.savez(f"{prefix}.npz", **Converter(slices, attributes, whole).convert())


def save_rank(prefix, dp, pp, tp):
    from paddle.distributed import fleet
    from paddle.incubate.distributed.utils.io import save_for_auto_inference

    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": dp, "mp_degree": tp, "pp_degree": pp}
    fleet.init(is_collective=True, strategy=strategy)
    groups = fleet.get_hybrid_communicate_group()
    stage, position = groups.get_stage_id(), groups.get_model_parallel_rank()
    parallel = fleet.meta_parallel
    layers = [parallel.VocabParallelEmbedding(12, 4)] if stage == 0 else []
    layers += [
        paddle.nn.LayerNorm(4),
        parallel.ColumnParallelLinear(4, 6, has_bias=True),
        parallel.RowParallelLinear(6, 4),
    ]
    model = paddle.nn.Sequential(*layers)
    # Each whole tensor counts up from 1000 times its stage.
    for parameter in model.parameters():
        shape, axis = list(parameter.shape), getattr(parameter, "split_axis", None)
        if axis is not None:
            shape[axis] *= tp
        whole = np.arange(np.prod(shape), dtype="float32").reshape(shape) + 1000 * stage
        part = whole if axis is None else np.split(whole, tp, axis)[position]
        parameter.set_value(np.ascontiguousarray(part))
    save_for_auto_inference(prefix, model)
    paddle.distributed.barrier()


def save(folder):
    random = np.random.default_rng(0)
    tensors = {
        dtype: paddle.to_tensor(random.normal(size=(3, 5)).astype("float32") * 50).astype(dtype)
        for dtype in ("float32", "float16", "bfloat16", "float64", "int64", "int8", "bool")
    }
    tensors["scalar"] = paddle.to_tensor(1.5)
    tensors["empty"] = paddle.zeros([0, 3])
    tensors["long"] = paddle.to_tensor(random.normal(size=(300, 2, 100)))
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    column_major = np.asfortranarray(random.normal(size=(2, 3, 4)))
    nested = {"model": {"w": tensors["float16"]}, "list": [7, column_major], "epoch": 3}
    for protocol in (2, 3, 4):
        paddle.save(tensors, f"{folder}/state{protocol}.pdparams", protocol=protocol)
        np.savez(f"{folder}/state{protocol}.npz", **arrays)
        paddle.save(nested, f"{folder}/nested{protocol}.pdparams", protocol=protocol)
        expected = {"model.w": arrays["float16"], "list.1": column_major}
        np.savez(f"{folder}/nested{protocol}.npz", **expected)


if __name__ == "__main__":
    command, *arguments = sys.argv[1:]
    if command == "merge":
        for argument in arguments:
            merge(argument)
    elif command == "rank":
        save_rank(arguments[0], *map(int, arguments[1:]))
    else:
        save(*arguments)
