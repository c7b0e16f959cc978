"""tp_group and replica_group, under torchrun with four gloo processes."""

import json
from pathlib import Path

import pytest
from sdk_support import BUILD, run, run_python


@pytest.fixture(scope="module")
def seen(smollm, tmp_path_factory):
    """What each process saw. They start once, since each has to import PyTorch."""
    out = tmp_path_factory.mktemp("replicas")
    sizes = "layers=4 hidden=64 heads=4 kv_heads=2 head_dim=16 ffn=256 vocab=1001 tied=1"
    for seed in "12":
        run(BUILD / "bin" / "make-model", out / seed, *sizes.split(), f"seed={seed}")
    worker = Path(__file__).with_name("replica_worker.py")
    launcher = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
    run_python(*launcher, "--nproc-per-node=4", worker, smollm, out / "1", out / "2", out)
    ranks = [json.loads((out / f"{rank}.json").read_text()) for rank in range(4)]
    return {key: [rank.get(key) for rank in ranks] for key in ranks[0]}


def test_replicas_hold_the_right_bits_and_read_the_file_once(seen, smollm):
    size = (smollm / "model.safetensors").stat().st_size
    assert all(seen["same"]) and all(seen["filled"])
    for counted in (seen["bytes_read"], seen["kernel_bytes"]):
        print(f"read {sum(counted) / size:.2%} of the file: {counted}")
        assert 0.99 * size <= sum(counted) <= 1.05 * size
        assert max(counted) <= 0.3 * size


def test_a_tp_group_sets_size_and_rank_and_is_checked(seen):
    assert all(seen["split"]) and all(seen["staged"])
    for message in seen["wrong_size"]:
        assert message.startswith("UsageError: tp_group has 4") and "autotp_size" in message
    assert all("of tp_group" in message for message in seen["wrong_rank"])


@pytest.mark.parametrize(
    ("case", "culprit", "error"),
    [("absent", 2, "NotFoundError"), ("cancelled", 1, "CancelledError")],
)
def test_a_replica_that_fails_makes_the_others_raise(seen, case, culprit, error):
    for rank, message in enumerate(seen[case]):
        told = f"ReplicaError: replica {culprit} failed: {error}"
        assert message.startswith(error if rank == culprit else told)


def test_a_replica_that_dies_makes_the_others_raise(seen):
    assert all(message.startswith("ReplicaError") for message in seen["killed"][:3])


def test_replicas_of_different_models_are_not_mixed(seen):
    assert all("0 and 3 differ in their names" in message for message in seen["other_dtype"])
    assert all("0 and 3 differ in their weights" in message for message in seen["other_weights"])
