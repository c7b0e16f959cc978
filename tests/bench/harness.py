"""What the benchmarks share: contestants, alternating rounds, and verdicts on targets."""

import json
import mmap
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

HERE = Path(__file__).resolve().parent
PEER_TESTS = HERE.parent / "peers"
BUILD = (HERE.parents[1] / os.environ.get("LOADER_BUILD", "build")).resolve()
CORES = len(os.sched_getaffinity(0))
MANY = max(16, 2 * CORES)
MIB = 1 << 20
ROUNDS = int(os.environ.get("ROUNDS", "7"))
FUSED = {"layout": "fused", "dtype": "fp16"}
# A virtual machine returns free pages two seconds after they were freed, and its disk stalls then.
SETTLING_SECONDS = 2.5


class CannotRun(Exception):
    """A contestant failed, with its own words."""


@dataclass(frozen=True)
class Sample:
    seconds: float
    bytes: int
    peak_bytes: int
    read_bytes: int = 0


@dataclass(frozen=True)
class Contestant:
    run: Callable[[], Sample]
    file: Path | None = None  # what it reads, to evict or to cache beforehand
    settings: str = ""
    memory: int = 0  # what it fills, if that is not as large as the file


@dataclass(frozen=True)
class Series:
    samples: list[Sample]

    @property
    def seconds(self) -> list[float]:
        return [sample.seconds for sample in self.samples]

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def peak_mib(self) -> float:
        return max(sample.peak_bytes for sample in self.samples) / MIB

    @property
    def overhead_mib(self) -> float:
        return max(sample.peak_bytes - sample.bytes for sample in self.samples) / MIB

    def ratios(self, other: "Series") -> list[float]:
        """Of times within a round, which cancels the machine's drift."""
        return [a / b for a, b in zip(self.seconds, other.seconds, strict=True)]

    def over(self, other: "Series") -> float:
        return statistics.median(self.ratios(other))


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f}-{max(values):.2f})"


def native(*words: object, faults: str = "", **options: object) -> Sample:
    """One measurement by loader-bench, in a new process."""
    command = [BUILD / "bin/loader-bench", *words, *(f"{k}={v}" for k, v in options.items())]
    injection = {"LD_PRELOAD": str(BUILD / "lib/libfaults.so"), "FAULTS": faults} if faults else {}
    done = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, env=os.environ | injection
    )
    if done.returncode:
        raise CannotRun(done.stderr.strip())
    return Sample(**json.loads(done.stdout))


def weights_of(model: Path) -> Path:
    return next(path for path in sorted(model.iterdir()) if path.suffix in (".safetensors", ".bin"))


def our_load(model: Path, device: str = "cpu", **options: object) -> Contestant:
    return Contestant(lambda: native("load", model, device=device, **options), weights_of(model))


def evict(file: Path) -> None:
    with file.open("rb") as opened:
        os.fsync(opened.fileno())
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cache(file: Path) -> None:
    native("read", file, "buffered", CORES, 2, "discard")


def claim_memory(size: int) -> None:
    """Touches and frees memory. A hypervisor may take back pages that stay free for a few seconds,
    and whoever touches them next then measures the hypervisor."""
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(-(-size // mmap.PAGESIZE))


def sample(contestant: Contestant, cold: bool) -> Sample:
    if contestant.file:
        (evict if cold else cache)(contestant.file)
        time.sleep(SETTLING_SECONDS if cold else 0)
        claim_memory((contestant.memory or contestant.file.stat().st_size) + 1024 * MIB)
    return contestant.run()


def alternate(contestants: dict[str, Contestant], rounds: int, cold: bool) -> dict[str, Series]:
    """Each round runs every contestant once, forwards and backwards in turn."""
    results = {name: Series([]) for name in contestants}
    for number in range(rounds):
        for name in reversed(contestants) if number % 2 else contestants:
            results[name].samples.append(sample(contestants[name], cold))
    return results


def best_of(choices: Iterable[Contestant], cold: bool, tries: int = 1) -> Contestant:
    timed, failure = [], CannotRun("it has no settings")
    for choice in choices:
        try:
            timed.append((min(sample(choice, cold).seconds for _ in range(tries)), choice))
        except CannotRun as error:
            failure = error
    if not timed:
        raise failure
    return min(timed, key=lambda pair: pair[0])[1]


def plain_read(file: Path, cold: bool) -> Contestant:
    """The fastest of several ways to read the file into fresh memory."""
    choices = [("buffered", CORES, 2), ("buffered", CORES, 16), ("buffered", MANY, 4)]
    if cold:
        choices = [choices[-1], ("direct", MANY, 4), ("direct", 32, 8)]
    reads = (
        Contestant(partial(native, "read", file, *c), file, "{}, {} threads, {} MiB".format(*c))
        for c in choices
    )
    return best_of(reads, cold, tries=2)


class PeerProcess:
    """A Python that has imported the peers, and forks for each measurement."""

    def __init__(self, huge_pages: bool) -> None:
        huge = {"THP_MEM_ALLOC_ENABLE": "1", "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
        quiet = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        self.huge_pages = huge_pages
        self.process = subprocess.Popen(
            [sys.executable, "-B", HERE / "peer_worker.py"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ
            | quiet
            | {"PYTHONPATH": f"{BUILD / 'python'}:{PEER_TESTS}"}
            | (huge if huge_pages else {}),
        )
        self.process.stdout.readline()  # its imports must not run beside a measurement

    def ask(self, **request: object) -> Sample:
        print(json.dumps(request, default=str), file=self.process.stdin, flush=True)
        answer = json.loads(self.process.stdout.readline())
        if "error" in answer:
            raise CannotRun(answer["error"])
        return Sample(**answer)


class Verdicts:
    def __init__(self) -> None:
        self.missed = 0

    def at_most(self, what: str, figure: float, target: float, unit: str = "x") -> None:
        self._print(what, figure, f"at most {target:g}{unit}", unit, figure <= target)

    def at_least(self, what: str, figure: float, target: float, unit: str = "x") -> None:
        self._print(what, figure, f"at least {target:g}{unit}", unit, figure >= target)

    def _print(self, what: str, figure: float, target: str, unit: str, held: bool) -> None:
        self.missed += not held
        print(f"  {what:<52} {figure:7.2f}{unit:<4} {target}: {'holds' if held else 'MISSED'}")


def run_sections(sections: dict[str, Callable[[Verdicts], None]]) -> None:
    """Runs the sections that the command line names, or all. Exits with 1 if a target is missed."""
    names = sys.argv[1:] or list(sections)
    if not set(names) <= set(sections):
        sys.exit(f"the sections are: {' '.join(sections)}")
    sys.stdout.reconfigure(line_buffering=True)
    verdicts = Verdicts()
    for name in names:
        sections[name](verdicts)
    sys.exit(1 if verdicts.missed else 0)
