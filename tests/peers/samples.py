"""Finds the code samples of a Markdown page, and runs them as a reader would.

A page's samples run in order, in one folder, where `model` is a real model.

| fence | what happens |
| --- | --- |
| sh | runs in one `bash -e` for the whole page; jobs left running are ended afterwards |
| python | runs after the shell's samples, in one process for the whole page |
| c, with `main` | is built against the installed SDK, and run with `model` as its argument |
| c, without | must be a quotation from a source that the build compiles |
| any other language | is output or data |

A comment on the line above a fence changes that. `<!-- test: checkout -->` marks commands that
build or install the checkout, which `make test-packaging` runs in a fresh clone.
`<!-- test: vllm -->` marks the command that `make test-vllm` runs.
`<!-- test: file PATH -->` writes the sample to that file.
"""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sdk_support import BUILD, ROOT, environment

PAGES = ["README.md", "docs/plugins.md", "docs/install.md"]
SLOW_PAGES = ["docs/python.md"]  # starts PyTorch four times
FENCE = re.compile(r"(?:^<!-- test: ([^\n]*) -->\n)?^```(\w*)\n(.*?)^```$", re.M | re.S)
DATA = {"text", "json", "hjson", "console", "toml", "ini"}

# A reader waits for a server to say that it listens; a script has to look.
WAIT_FOR_SOCKET = "for _ in $(seq 500); do test -S {0} && break; sleep 0.02; done"


@dataclass
class Sample:
    mark: str
    language: str
    text: str


def samples_of(page):
    text = (ROOT / page).read_text()
    samples = [Sample(*found) for found in FENCE.findall(text)]
    assert 2 * len(samples) == text.count("```"), f"{page} has a fence that is indented or open"
    return samples


def is_quotation(sample):
    sources = [path for folder in ("sdk", "plugins") for path in (ROOT / folder).rglob("*")]
    texts = (path.read_text() for path in sources if path.suffix in (".c", ".h", ".txt"))
    return any(" ".join(sample.text.split()) in " ".join(text.split()) for text in texts)


def with_waits(commands):
    def wait(job):
        socket = re.search(r"--socket[ =](\S+)", job[0])
        return f"{job[0]}\n{WAIT_FOR_SOCKET.format(socket[1])}" if socket else job[0]

    return re.sub(r"^.*[^&]&[ ]*(#.*)?$", wait, commands, flags=re.M)


def write_file(path, text):
    return f"mkdir -p $(dirname {path}); cat > {path} <<'END_OF_SAMPLE'\n{text}END_OF_SAMPLE"


def script_of(page):
    """One shell script that runs every sample of the page but those that others run."""
    steps, python = [], []
    for sample in samples_of(page):
        if sample.mark in ("checkout", "vllm"):
            continue
        if sample.mark.startswith("file "):
            steps.append(write_file(sample.mark.removeprefix("file "), sample.text))
        elif sample.language in ("sh", "bash"):
            steps.append(with_waits(sample.text))
        elif sample.language == "python":
            python.append(sample.text)
        elif sample.language == "c" and re.search(r"\bint main\(", sample.text):
            steps.append(write_file("sample.c", sample.text))
            steps.append("cc -Wall -Werror sample.c $(pkg-config --cflags --libs loader) -o sample")
            steps.append("LD_LIBRARY_PATH=$(pkg-config --variable=libdir loader) ./sample $MODEL")
        elif sample.language in ("c", "cmake"):
            assert is_quotation(sample), f"{page} quotes what no source holds:\n{sample.text}"
        else:
            assert sample.language in DATA, f"{page} has a sample that nothing runs:\n{sample.text}"
    if python:
        steps += ['cd "$START"', write_file("samples.py", "\n".join(python)), "python samples.py"]
    return "\n".join(steps)


def run_script(script, folder, **variables):
    """Ends whatever the script leaves running."""
    log = folder.with_suffix(".log")
    with log.open("w") as output:
        shell = subprocess.Popen(
            ["bash", "-ex", "-o", "pipefail", "-c", script],
            cwd=folder,
            env=environment(START=folder, **variables),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        assert shell.wait(timeout=1500) == 0, log.read_text()[-6000:]
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGTERM)


def run_page(page, prefix, model, folder):
    folder.mkdir()
    (folder / "model").symlink_to(model)
    path = [prefix / "bin", Path(sys.executable).parent, os.environ["PATH"]]
    run_script(
        script_of(page),
        folder,
        MODEL=folder / "model",
        PATH=os.pathsep.join(map(str, path)),
        PKG_CONFIG_PATH=next(prefix.rglob("loader.pc")).parent,
        PYTHONPATH=BUILD / "python",
    )
