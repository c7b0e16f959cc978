"""Loads into host memory beside a plain read. It needs only Python's own library."""

from functools import partial

import models
from harness import (
    CORES,
    FUSED,
    ROUNDS,
    Verdicts,
    alternate,
    our_load,
    plain_read,
    run_sections,
    spread,
    weights_of,
)


def against_plain_read(verdicts: Verdicts, cold: bool) -> None:
    model = models.generated()
    jobs = {
        "raw": our_load(model, layout="raw"),
        "plain read": plain_read(weights_of(model), cold),
        "fused fp16": our_load(model, **FUSED),
    }
    results = alternate(jobs, ROUNDS, cold)
    plain = results.pop("plain read")
    print(f"To host memory, {'cold' if cold else 'cached'}, {CORES} cores, {ROUNDS} rounds")
    print(f"  plain read ({jobs['plain read'].settings}): {spread(plain.seconds)} s")
    targets = {"raw": 1.1, "fused fp16": 1.2 if cold else 1.3}
    for name, series in results.items():
        print(f"  {name}: {spread(series.seconds)} s, {spread(series.ratios(plain))} times as long")
        verdicts.at_most(f"{name} over the plain read", series.over(plain), targets[name])
        verdicts.at_most(f"{name}: peak memory above the weights", series.overhead_mib, 128, " MiB")


def scale(verdicts: Verdicts) -> None:
    names = ("llama-1.3gb", "llama-13gb")
    jobs = {name: our_load(models.generated(name), **FUSED) for name in names}
    small, large = alternate(jobs, 5, cold=True).values()
    print(f"\nFused fp16 to cpu, cold: 1.3 GB {small.median:.3f} s, 13 GB {large.median:.3f} s")
    per_byte = large.over(small) * small.samples[0].bytes / large.samples[0].bytes
    verdicts.at_most("13 GB over 1.3 GB, per byte", per_byte, 1.15)
    verdicts.at_most("1.3 GB: peak memory above the weights", small.overhead_mib, 128, " MiB")
    verdicts.at_most("13 GB: peak memory above the weights", large.overhead_mib, 128, " MiB")


def latency(verdicts: Verdicts) -> None:
    jobs = {
        delay: our_load(models.generated(), faults=f"read_microseconds={delay}", **FUSED)
        for delay in (0, 5000)
    }
    prompt, delayed = alternate(jobs, ROUNDS, cold=True).values()
    print(f"\nFused fp16 to cpu, cold: {prompt.median:.3f} s, 5 ms a read {delayed.median:.3f} s")
    verdicts.at_least("speed with the latency over without", 100 * prompt.over(delayed), 80, "%")


if __name__ == "__main__":
    states = {"cached": False, "cold": True}
    sections = {name: partial(against_plain_read, cold=cold) for name, cold in states.items()}
    run_sections(sections | {"latency": latency, "scale": scale})
