"""What the tests of the SDK share. Importing it makes the built Python package importable."""

import os
import shlex
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from conftest import LAUNCHER_VARIABLES, ROOT

BUILD = Path(os.environ.get("LOADER_BUILD", ROOT / "build")).resolve()
sys.path.insert(0, str(BUILD / "python"))

import weightloader  # noqa: E402

__all__ = ["weightloader"]

SMOLLM_TENSORS = 2 + 30 * 7  # fused: the embedding, the final norm and the layers; the head is tied


def environment(**changes):
    """This one, without what could find the checkout or a launcher."""
    dropped = {"LOADER_PLUGIN_PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "MAKEFLAGS", "LOADER_BUILD"}
    kept = {k for k in os.environ if k not in dropped and not LAUNCHER_VARIABLES.fullmatch(k)}
    return {k: os.environ[k] for k in kept} | {k: str(v) for k, v in changes.items()}


def run(*command, cwd=None, env=None, input=None, timeout=600):
    """The output of a command that must succeed."""
    command = list(map(str, command))
    result = subprocess.run(
        command,
        cwd=cwd,
        env=environment(**env or {}),
        input=input,
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    failure = f"{shlex.join(command)} gave {result.returncode}:\n{result.stdout}{result.stderr}"
    assert result.returncode == 0, failure
    return result.stdout


def run_python(*arguments, **options):
    return run(sys.executable, *arguments, env={"PYTHONPATH": BUILD / "python"}, **options)


def installed_tree(tmp_path_factory):
    """The build, installed in one place and then moved to another; once for all tests."""
    first, moved = (tmp_path_factory.getbasetemp() / name for name in ("first", "moved"))
    if not moved.exists():
        run("cmake", "--install", BUILD, "--prefix", first)
        first.rename(moved)
    return moved


@contextmanager
def serving(program, path, *roots):
    options = [word for root in roots for word in ("--root", root)]
    with subprocess.Popen([program, "serve", "--socket", path, *options]) as server:
        try:
            while not is_listening(path):
                assert server.poll() is None, "the server ended"
                time.sleep(0.02)
            yield server
        finally:
            server.terminate()


def is_listening(path):
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0
