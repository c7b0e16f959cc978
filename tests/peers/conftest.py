"""Fixtures for the comparisons with other programs: the loader, and real models from the hub."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
LAUNCHER_VARIABLES = re.compile(r"RANK|WORLD_SIZE|LOCAL_RANK|(OMPI|PMI|SLURM)_.*")


class Loader:
    """Runs the command: `loader("export", model, "--out", out)`, `loader.json("plan", model)`."""

    def __init__(self, path):
        self.path = path

    def __call__(self, *arguments, status=0, env=None, cwd=None):
        """Gives the finished process, after asserting its exit status unless that is None."""
        inherited = {k: v for k, v in os.environ.items() if not LAUNCHER_VARIABLES.fullmatch(k)}
        result = subprocess.run(
            [self.path, *map(str, arguments)],
            env=inherited | (env or {}),
            cwd=cwd,
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )
        assert status in (None, result.returncode), f"exit {result.returncode}: {result.stderr}"
        return result

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)


@pytest.fixture(scope="session")
def build_dir():
    return Path(os.environ.get("LOADER_BUILD", ROOT / "build")).resolve()


@pytest.fixture(scope="session")
def loader_binary(build_dir):
    path = build_dir / "bin" / "loader"
    if not path.exists():
        pytest.fail(f"{path} is missing: run make, or set LOADER_BUILD to the build folder")
    return path


@pytest.fixture(scope="session")
def loader(loader_binary):
    return Loader(loader_binary)


def hub_model(name):
    """The model's folder in the Hugging Face cache. Skips the test if the hub does not serve it."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    def fetch(file):
        try:
            return hf_hub_download(name, file, local_files_only=True)
        except LocalEntryNotFoundError:
            return hf_hub_download(name, file)

    try:
        folder = Path(fetch("config.json")).parent
        fetch("model.safetensors")
        for file in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
            try:
                fetch(file)
            except EntryNotFoundError:
                continue
    except Exception as error:  # the hub's client has no common base for its failures
        pytest.skip(f"the hub does not serve {name}: {type(error).__name__}: {error}")
    return folder


@pytest.fixture(scope="session")
def smollm():
    return hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def pythia():
    return hub_model("EleutherAI/pythia-70m")


@pytest.fixture(scope="session")
def gpt2():
    return hub_model("openai-community/gpt2")


def pytest_configure(config):
    config.addinivalue_line("markers", "full: run by `make test-peers`, and left out of CI")
