"""Planning, other formats, adapters and parallel ranks, each against its target."""

import tempfile
from functools import partial
from pathlib import Path

import models
from harness import (
    MIB,
    Contestant,
    PeerProcess,
    Verdicts,
    alternate,
    native,
    our_load,
    run_sections,
    weights_of,
)

FUSED = {"layout": "fused", "dtype": "fp16"}


def planning(verdicts: Verdicts) -> None:
    print("Planning from a config.json, from opening to the report, medians of 15")
    for layers, devices, target in ((80, 8, 20), (1000, 64, 200)):
        budgets = ",".join(f"{i}={24 + 8 * (i % 7)}GiB" for i in range(devices))
        jobs = {
            action: Contestant(
                partial(native, action, models.configuration(layers), max_memory=budgets)
            )
            for action in ("plan", "summary")
        }
        for action, series in alternate(jobs, 15, cold=False).items():
            what = f"{action}, {layers} layers of a 70B, {devices} devices"
            verdicts.at_most(what, series.median * 1000, target, " ms")


def opening(verdicts: Verdicts) -> None:
    jobs = {
        count: Contestant(partial(native, "open", models.many_tensors(count), layout="raw"))
        for count in (20_000, 200_000)
    }
    few, many = alternate(jobs, 15, cold=False).values()
    print(f"Opening, medians of 15: 20,000 tensors {few.median:.3f} s, 200,000 {many.median:.3f} s")
    verdicts.at_most("200,000 tensors over 20,000", many.over(few), 12)


def formats(verdicts: Verdicts) -> None:
    model, adapter = models.generated(), models.adapter()
    jobs = {
        "safetensors": our_load(model, **FUSED),
        "bin": our_load(models.pickled(), **FUSED),
        "lora": our_load(model, lora=adapter, **FUSED),
    }
    plain, pickled, adapted = alternate(jobs, 15, cold=False).values()
    print(
        f"Fused fp16 load, cached, medians of 15: safetensors {plain.median:.3f} s, "
        f".bin {pickled.median:.3f} s, with a rank-16 adapter {adapted.median:.3f} s"
    )
    verdicts.at_most(".bin over safetensors", pickled.over(plain), 1.15)
    verdicts.at_most(".bin: peak memory above the weights", pickled.overhead_mib, 128, " MiB")
    verdicts.at_most("with the adapter over without", adapted.over(plain), 2.5)


def peft(_: Verdicts) -> None:
    model, adapter = models.generated(), models.adapter()
    request = {
        "peer": "peft_merge",
        "device": "cpu",
        "settings": {},
        "inputs": {"model": model, "adapter": adapter},
        "warm_up": {
            "model": models.generated("llama-tiny"),
            "adapter": models.adapter("llama-tiny"),
        },
    }
    jobs = {
        "ours": our_load(model, lora=adapter, layout="hf", dtype="fp16"),
        "peft": Contestant(partial(PeerProcess(huge_pages=True).ask, **request), weights_of(model)),
    }
    ours, theirs = alternate(jobs, 3, cold=False).values()
    print(
        f"Merging that adapter into the hf layout in fp16, medians of 3: {ours.median:.3f} s; "
        f"peft {theirs.median:.3f} s, which is {theirs.over(ours):.1f} times as long"
    )


def ranks(verdicts: Verdicts) -> None:
    model = models.generated()
    size = weights_of(model).stat().st_size

    def share(**options: int) -> float:
        return 100 * native("load", model, device="cpu", **options).read_bytes / size

    print("Share of the file that is read, by /proc/self/io")
    verdicts.at_most("any one rank of tp 4", max(share(tp=4, rank=r) for r in range(4)), 50, "%")
    verdicts.at_most("any one stage of pp 4", max(share(pp=4, rank=r) for r in range(4)), 32, "%")
    verdicts.at_most("all ranks of tp 4 in one process", share(tp=4), 101, "%")
    verdicts.at_most("all ranks of tp 4 and pp 4 in one process", share(tp=4, pp=4), 101, "%")


def resplitting(verdicts: Verdicts) -> None:
    print("Peak memory of re-splitting an export from tp 4 to tp 2")
    for name in ("llama-1b", "llama-1gib-tensor"):
        model = models.generated(name)
        with tempfile.TemporaryDirectory(dir=models.CACHE) as folder:
            four = native("export", model, tp=4, out=f"{folder}/four")
            two = native("export", f"{folder}/four", tp=2, out=f"{folder}/two")
        verdicts.at_most(f"{name}, in {two.seconds:.1f} s", two.peak_bytes / MIB, 128, " MiB")
        verdicts.at_most(
            f"  its first export, in {four.seconds:.1f} s", four.peak_bytes / MIB, 128, " MiB"
        )


def checksums(verdicts: Verdicts) -> None:
    print("A load with checksums over one without, cached, medians of 15")
    with tempfile.TemporaryDirectory(dir=models.CACHE) as folder:
        native("export", models.generated(), layout="hf", out=folder)
        for name, model in (("an export", Path(folder)), ("a zip", models.pickled())):
            for how, options in (("as stored", {"layout": "hf"}), ("fused fp16", FUSED)):
                jobs = {
                    mode: our_load(model, checksums=mode, **options) for mode in ("auto", "none")
                }
                checked, unchecked = alternate(jobs, 15, cold=False).values()
                what = f"{name}, {how}, in {checked.median:.3f} s"
                verdicts.at_most(what, checked.over(unchecked), 1.2)


def exporting(verdicts: Verdicts) -> None:
    print("What an export of one 70B layer reads over what it writes, by /proc/self/io")
    with tempfile.TemporaryDirectory(dir=models.CACHE) as folder:

        def measure(what: str, model: Path, out: str, **options: object) -> None:
            done = native("export", model, out=f"{folder}/{out}", force="true", **options)
            written = sum(file.stat().st_size for file in Path(folder, out).iterdir())
            verdicts.at_most(f"{what}, in {done.seconds:.1f} s", done.read_bytes / written, 2)

        measure("fused", models.generated("llama-70b-layer"), "out")
        measure("hf, tp 4", models.generated("llama-70b-layer"), "out", layout="hf", tp=4)
        measure("fused, tp 4", models.generated("llama-70b-layer"), "out", tp=4)
        measure("hf, from that export", Path(folder, "out"), "whole", layout="hf")
        measure("fused, from that export", Path(folder, "whole"), "out")


if __name__ == "__main__":
    sections = (planning, opening, formats, peft, ranks, resplitting, checksums, exporting)
    run_sections({f.__name__: f for f in sections})
