"""The plugin's `lora` and `url`, against the default loader on an ordinary folder."""

import shutil
import sys
from contextlib import ExitStack

import families
import pytest
import variants
from engine import HERE, load_models, ours, parameters, require_vllm

sys.path.append(str(HERE.parent / "peers"))
import servers

ADAPTED = ["qwen2", "gpt2"]  # the second is stored transposed, with square matrices
SETTINGS = {"tp 1": {}, "tp 2": {"tp": 2}, "float16": {"args": {"dtype": "float16"}}}


def adapter_jobs(folder):
    jobs = {}
    for family in ADAPTED:
        base, adapter, merged = variants.adapted(family, folder / family)
        jobs[f"{family} base"] = {"model": base}
        for name, job in SETTINGS.items():
            jobs[f"{family} {name} merged"] = job | {"model": merged}
            jobs[f"{family} {name}"] = ours(job | {"model": base}, lora=adapter)
    return jobs


def url_jobs(folder, url):
    families.write("mixtral", folder / "remote")
    (folder / "local").mkdir()
    shutil.copy(folder / "remote/config.json", folder / "local")
    return {
        "files": {"model": folder / "remote", "tp": 2},
        "url": ours({"model": folder / "local", "tp": 2}, url=f"{url}/remote"),
    }


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    require_vllm()
    folder = tmp_path_factory.mktemp("sources")
    with ExitStack() as stack:
        jobs = adapter_jobs(folder)
        if servers.NGINX:
            nginx = stack.enter_context(servers.nginx(folder, tmp_path_factory.mktemp("nginx")))
            jobs |= url_jobs(folder, nginx.url)
        return load_models(jobs)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("family", ADAPTED)
def test_an_adapter_gives_what_peft_merges(family, setting, results):
    expected = parameters(results, f"{family} {setting} merged")
    assert expected != parameters(results, f"{family} base")
    assert parameters(results, f"{family} {setting}") == expected


@pytest.mark.skipif(not servers.NGINX, reason="nginx is not installed")
def test_weights_come_from_a_url(results):
    assert parameters(results, "url") == parameters(results, "files")
