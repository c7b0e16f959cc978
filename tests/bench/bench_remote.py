"""Loads from URLs, against servers on this machine. The sections are: nginx s3 delay shares."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import models
from harness import (
    BUILD,
    HERE,
    MIB,
    ROUNDS,
    CannotRun,
    Contestant,
    PeerProcess,
    Sample,
    Series,
    Verdicts,
    alternate,
    best_of,
    claim_memory,
    native,
    run_sections,
    spread,
)

sys.path.append(str(HERE.parent / "peers"))
import servers

PROGRAM = BUILD / "bin/bench-remote"
MOST_MIB_BEYOND = 256


def weights() -> Path:
    return models.generated() / "model.safetensors"


def ranges(url: str, connections: int, *file: Path) -> Sample:
    command = [PROGRAM, "ranges", url, weights().stat().st_size, connections, *file]
    return Sample(**json.loads(subprocess.check_output(list(map(str, command)))))


def our_load(url: str, **options: object) -> Contestant:
    return Contestant(
        partial(native, "load", url, device="cpu", layout="raw", **options), weights()
    )


def report(*arguments: object) -> dict:
    command = [BUILD / "bin/loader", *arguments, "--json"]
    return json.loads(subprocess.check_output(list(map(str, command))))


def race(title: str, contestants: dict[str, Contestant]) -> dict[str, Series]:
    results = alternate(contestants, ROUNDS, cold=False)
    print(title)
    for name, series in results.items():
        times = spread(results["loader"].ratios(series))
        settings = contestants[name].settings
        print(
            f"  {name:<20} {spread(series.seconds)} s; loader takes {times} times that  {settings}"
        )
    return results


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=models.CACHE) as folder:
        yield Path(folder)


@contextmanager
def slow_server() -> Iterator[str]:
    """It adds 50 ms to each request, and gives each connection 100 MB/s."""
    pipe = subprocess.PIPE
    with subprocess.Popen([PROGRAM, "serve"], stdin=pipe, stdout=pipe, cwd=models.CACHE) as server:
        yield server.stdout.readline().decode().strip()


def from_nginx(verdicts: Verdicts) -> None:
    with scratch() as folder, servers.nginx(models.generated(), folder) as nginx:
        url = f"{nginx.url}/model.safetensors"
        counts = (2, 4, 16)
        plain = (Contestant(partial(ranges, url, n), weights(), f"{n} connections") for n in counts)
        contestants = {
            "loader": our_load(nginx.url),
            "libcurl": best_of(plain, cold=False, tries=2),
        }
        results = race("A raw load from nginx", contestants)
    ours = results["loader"]
    verdicts.at_most("against parallel ranges into memory", ours.over(results["libcurl"]), 1.2)
    verdicts.at_most("memory beyond the weights", ours.overhead_mib, MOST_MIB_BEYOND, " MiB")


def download_and_load(url: str, folder: Path, connections: int) -> Sample:
    """The file is not flushed, and is loaded from the page cache."""
    fetched = ranges(url, connections, folder / "copy.safetensors")
    claim_memory(fetched.bytes)
    loaded = native("load", folder / "copy.safetensors", device="cpu", layout="raw")
    (folder / "copy.safetensors").unlink()
    return Sample(fetched.seconds + loaded.seconds, loaded.bytes, loaded.peak_bytes)


def streamer(peer: PeerProcess, threads: int) -> Sample:
    return peer.ask(
        peer="runai_model_streamer",
        device="cpu",
        settings={"threads": threads},
        inputs={"model": "s3://public/model"},
        warm_up={"model": "s3://public/tiny"},
    )


def from_s3(verdicts: Verdicts) -> None:
    if not servers.WEED.exists():
        print("A raw load from S3 is skipped: SeaweedFS needs micromamba")
        return
    with scratch() as folder, servers.seaweedfs(folder) as store:
        store.upload(models.generated(), "public/model")
        store.upload(models.generated("llama-tiny"), "public/tiny")
        os.sync()
        os.environ.update(store.environment, RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0")
        url = f"http://127.0.0.1:{store.port}/public/model/model.safetensors"
        download = Contestant(
            partial(download_and_load, url, folder, 8), weights(), "8 connections"
        )
        contestants = {"loader": our_load("s3://public/model"), "download, then load": download}
        peer = PeerProcess(huge_pages=True)
        choices = (
            Contestant(partial(streamer, peer, n), weights(), f"{n} threads") for n in (2, 8)
        )
        try:
            contestants["Run:ai"] = best_of(choices, cold=False)
        except CannotRun as error:
            print(f"Run:ai's streamer cannot run: {error}")
        results = race("A raw load from SeaweedFS", contestants)
    ours = results["loader"]
    if "Run:ai" in results:
        verdicts.at_most("against Run:ai's streamer", ours.over(results["Run:ai"]), 1)
    verdicts.at_least(
        "as fast as download, then load", results["download, then load"].over(ours), 1.5
    )
    verdicts.at_most("memory beyond the weights", ours.overhead_mib, MOST_MIB_BEYOND, " MiB")


def with_delay(verdicts: Verdicts) -> None:
    with slow_server() as server:
        url = f"{server}/{models.generated().name}"
        usual = report(url, "--device", "cpu", "--layout", "raw")["profile"]["threads"]
        for count, options in ((8, {"threads": 8}), (usual, {})):
            plain = Contestant(partial(ranges, f"{url}/model.safetensors", count), weights())
            contestants = {"loader": our_load(url, **options), "libcurl": plain}
            results = race(f"50 ms a request, and {count} connections of 100 MB/s", contestants)
            share = 100 * results["libcurl"].over(results["loader"])
            verdicts.at_least("of the plain connections' rate", share, 80, " %")


def shares(verdicts: Verdicts) -> None:
    with slow_server() as server:
        dense, experts = (
            f"{server}/{m.name}" for m in (models.generated(), models.sharded_experts())
        )
        print("What is fetched, with that delay")
        for url, split in ((dense, "--pp 4"), (experts, "--pp 4"), (experts, "--tp 4 --ep 4")):
            loads = [
                report(url, "--device", "cpu", *split.split(), "--rank", rank) for rank in range(4)
            ]
            worst = max(loads, key=lambda load: load["profile"]["network"]["bytes"] / load["bytes"])
            network, kept = worst["profile"]["network"], worst["bytes"]
            requests, seconds = network["requests"], worst["seconds"]
            print(f"  {kept / MIB:.0f} MiB in {requests} requests, {seconds:.2f} s")
            beyond = 100 * (network["bytes"] / kept - 1)
            verdicts.at_most(f"beyond it: {Path(url).name} {split}", beyond, 10, " %")
        times = []
        for _ in range(ROUNDS):
            start = time.perf_counter()
            report("summary", experts)
            times.append(time.perf_counter() - start)
        print(f"  a summary of 160 shards: {spread(times)} s")
        verdicts.at_most("that summary", sorted(times)[len(times) // 2], 2, " s")


if __name__ == "__main__":
    run_sections({"nginx": from_nginx, "s3": from_s3, "delay": with_delay, "shares": shares})
