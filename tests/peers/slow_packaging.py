"""What builds the project again from its last commit: `make test-packaging`, some minutes."""

import json
import os
import re
import sys
import zipfile
from pathlib import Path

import pytest
from samples import PAGES, SLOW_PAGES, run_page, run_script, samples_of
from sdk_support import ROOT, SMOLLM_TENSORS, installed_tree, run

LOAD = """
import json, sys, numpy, weightloader
weights = weightloader.load(sys.argv[1], dtype="fp32", device="cpu")
maps = {line.split()[-1] for line in open("/proc/self/maps") if ".so" in line}
print(json.dumps([len(weights), numpy.from_dlpack(weights["embedding"])[17].tolist(), list(maps)]))
"""
VLLM_PLUGIN = """
from importlib.metadata import entry_points
print(entry_points(group="vllm.general_plugins")["weightloader"].load().__module__)
"""
BUNDLED = re.compile(r"lib(loader|uv|jansson|xxhash|isal|nettle|pcre2|microhttpd|gnutls)")
# These need root, fetch the checkout, or would start this suite again.
NOT_RUN = re.compile(r"^(sudo |git clone |cd loader$|make test|\.ci/run|scripts/).*", re.M)

pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is no git checkout")


def new_environment(folder):
    run(sys.executable, "-m", "venv", folder)
    return folder / "bin"


def assert_works(programs, model, folder):
    from safetensors import safe_open

    run(programs / "pip", "install", "numpy")
    count, row, libraries = json.loads(run(programs / "python", "-c", LOAD, model, cwd=folder))
    with safe_open(model / "model.safetensors", "pt") as file:
        assert row == file.get_slice("model.embed_tokens.weight")[17].float().tolist()
    assert count == SMOLLM_TENSORS + 1
    assert run(programs / "python", "-c", VLLM_PLUGIN, cwd=folder).strip() == "weightloader.vllm"

    loader = programs / "loader"
    assert json.loads(run(loader, model, "--json", cwd=folder))["plugin"] == "llama"
    plugins = [item["path"] for item in json.loads(run(loader, "plugins", "--json"))["plugins"]]
    (program,) = programs.parent.glob("lib/*/site-packages/weightloader/bin/loader")
    libraries += re.findall(r"=> (\S+)", run("ldd", program))
    own = plugins + [path for path in libraries if BUNDLED.match(Path(path).name)]
    assert len(plugins) == len(list(ROOT.glob("plugins/**/*.c"))) and len(own) > 10
    assert [path for path in own if not Path(path).is_relative_to(programs.parent)] == []

    run(loader, "plugins", "new", "mine", cwd=folder)
    run("cmake", "-S", "mine", "-B", "mine/build", cwd=folder)
    run("cmake", "--build", "mine/build", cwd=folder)
    run(loader, "plugins", "check", "mine/build/mine.so", cwd=folder)


def test_a_wheel_built_from_the_source_archive(smollm, tmp_path):
    run("git", "clone", ROOT, tmp_path / "clone")
    builder = new_environment(tmp_path / "builder")
    run(builder / "pip", "install", "build")
    run(builder / "python", "-m", "build", "--outdir", tmp_path, tmp_path / "clone")
    run("rm", "-rf", tmp_path / "clone", tmp_path / "builder")
    (wheel,) = tmp_path.glob("weightloader-*-cp310-abi3-linux_*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"weightloader/py.typed", "weightloader/bin/loader"} <= set(names)
    assert not [name for name in names if re.search("libcuda|simulat|test_", name)]

    programs = new_environment(tmp_path / "user")
    run(programs / "pip", "install", "--no-index", wheel)
    assert_works(programs, smollm, tmp_path)


def test_pip_installs_from_git(smollm, tmp_path):
    programs = new_environment(tmp_path / "user")
    run(programs / "pip", "install", f"git+{ROOT.as_uri()}")
    assert_works(programs, smollm, tmp_path)


@pytest.mark.parametrize("page", PAGES)
def test_the_samples_that_need_a_checkout(page, smollm, tmp_path):
    commands = [sample.text for sample in samples_of(page) if sample.mark == "checkout"]
    if not commands:
        pytest.skip(f"{page} has none")
    clone, home = tmp_path / "loader", tmp_path / "home"
    run("git", "clone", ROOT, clone)
    (clone / "model").symlink_to(smollm)
    home.mkdir()
    path = os.pathsep.join([str(new_environment(tmp_path / "python")), os.environ["PATH"]])
    script = NOT_RUN.sub(":", "\n".join(commands))
    run_script(script, clone, HOME=home, PATH=path, HF_HUB_CACHE=smollm.parents[2])


@pytest.mark.parametrize("page", SLOW_PAGES)
def test_every_sample_runs(page, smollm, tmp_path, tmp_path_factory):
    run_page(page, installed_tree(tmp_path_factory), smollm, tmp_path / "reader")
