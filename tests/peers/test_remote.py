"""URLs against real servers: nginx, SeaweedFS with credentials enforced, and the hub."""

import filecmp
import os
import shutil
import subprocess
from pathlib import Path

import gguf
import pytest
import servers
import torch
from safetensors.torch import load_file
from sdk_support import BUILD, weightloader

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
AWKWARD = "a b+c&d=é(1)*'"
MODELS = ["single", "sharded", "zip", "legacy", "meta", "ranks", "paddle", "gguf", AWKWARD]
MODELS += ["parts/net-00001-of-00003.gguf", "fp8"]
NO_AUTHORITIES = dict.fromkeys(
    ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"), ""
)


def write_gguf(path, state, tensors_per_part):
    path.parent.mkdir()
    writer = gguf.GGUFWriter(path, "tests", split_max_tensors=tensors_per_part)
    for name, tensor in state.items():
        writer.add_tensor(name, tensor.half().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def root(loader, tmp_path_factory):
    """A small model in each format."""
    root = tmp_path_factory.mktemp("models")
    shape = ["layers=2", "hidden=64", "heads=4", "kv_heads=2", "head_dim=16", "ffn=96", "vocab=300"]
    for name, shards in (("single", 1), ("sharded", 3), (AWKWARD, 2)):
        make = [BUILD / "bin/make-model", root / name, *shape, f"shards={shards}"]
        subprocess.run(make, check=True)
    state = load_file(root / "single/model.safetensors")
    for name, file in (("zip", "pytorch_model.bin"), ("legacy", "pytorch_model.bin")):
        (root / name).mkdir()
        torch.save(state, root / name / file, _use_new_zipfile_serialization=name == "zip")
    (root / "meta").mkdir()
    torch.save(state, root / "meta/consolidated.00.pth")
    loader("export", root / "single", "--tp", 2, "--out", root / "ranks")
    loader("export", root / "single", "--tp", 2, "--format", "paddle", "--out", f"{root}/paddle/")
    write_gguf(root / "gguf/model.gguf", state, 0)
    write_gguf(root / "parts/net.gguf", state, len(state) // 3)
    loader("export", root / "single", "--layout", "hf", "--quantize", "fp8", "--out", root / "fp8")
    return root


@pytest.fixture(scope="module")
def nginx(root, tmp_path_factory):
    if not servers.NGINX:
        pytest.skip("nginx is not installed")
    with servers.nginx(root, tmp_path_factory.mktemp("nginx")) as server:
        yield server


@pytest.fixture(scope="module")
def store(root, tmp_path_factory):
    if not servers.WEED.exists():
        pytest.skip("SeaweedFS is not installed: scripts/seaweedfs-environment needs micromamba")
    with servers.seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as server:
        server.upload(root, "models/all")
        server.upload(root / "sharded", "public")
        yield server


def assert_same_export(loader, url, folder, out, env=None):
    def exported(model, name):
        layout = "hf" if folder.name in ("ranks", "paddle") else "raw"
        loader("export", model, "--layout", layout, "--out", out / name, env=env)
        return load_file(out / name / "model.safetensors")

    torch.testing.assert_close(exported(url, "url"), exported(folder, "disk"), rtol=0, atol=0)


@pytest.mark.parametrize("name", MODELS)
def test_nginx_gives_the_bytes_on_disk(loader, root, nginx, name, tmp_path):
    env = {"SSL_CERT_FILE": str(nginx.certificate)}
    for number, url in enumerate((nginx.url, nginx.indexed_url, nginx.tls_url)):
        assert_same_export(loader, f"{url}/{name}", root / name, tmp_path / str(number), env)


def test_an_index_page_shows_files_of_any_name(loader, root, nginx, tmp_path):
    (root / "unusual").mkdir()
    shutil.copy(root / "single/model.safetensors", root / "unusual/my net.safetensors")
    assert_same_export(loader, f"{nginx.indexed_url}/unusual", root / "unusual", tmp_path)
    assert "HTTP 404" in loader("plan", f"{nginx.url}/unusual", status=1).stderr


def test_tls_is_verified(loader, nginx, tmp_path):
    def plan(url, status, **variables):
        return loader("plan", url, status=status, env=NO_AUTHORITIES | variables).stderr

    url, authority = f"{nginx.tls_url}/single", str(nginx.certificate)
    assert "certificate" in plan(url, 1)
    for variable in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        plan(url, 0, **{variable: authority})
    plan(url, 0, SSL_CERT_FILE=authority, SSL_CERT_DIR=str(tmp_path))
    shutil.copy(authority, tmp_path)
    subprocess.run(["openssl", "rehash", tmp_path], check=True)
    plan(url, 0, SSL_CERT_DIR=str(tmp_path))
    assert "certificate" in plan(url.replace("127.0.0.1", "localhost"), 1, SSL_CERT_FILE=authority)
    assert "give up TLS" in plan(f"{nginx.tls_url}/downgrade/single", 1, SSL_CERT_FILE=authority)


def test_python_takes_urls(root, nginx):
    from weightloader.torch import from_pretrained
    from weightloader.torch import load_file as our_load_file

    expected = load_file(root / "single/model.safetensors")
    found = our_load_file(f"{nginx.url}/single/model.safetensors")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    (root / "single/generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    model = from_pretrained(f"{nginx.url}/single", device="cpu")
    assert model.generation_config.eos_token_id == [7, 9]
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
    with pytest.raises(FileNotFoundError, match="HTTP 404"):
        weightloader.load(f"{nginx.url}/none")


@pytest.mark.parametrize("name", MODELS)
def test_s3_gives_the_bytes_on_disk(loader, root, store, name, tmp_path):
    assert_same_export(loader, f"s3://models/all/{name}", root / name, tmp_path, store.environment)


def test_s3_takes_the_bucket_in_the_host_name(loader, root, store, tmp_path):
    env = store.environment | {
        "AWS_ENDPOINT_URL": f"http://localhost:{store.port}",
        "AWS_S3_ADDRESSING_STYLE": "virtual",
    }
    assert_same_export(loader, f"s3://models/all/{AWKWARD}", root / AWKWARD, tmp_path, env)


def test_s3_enforces_credentials(loader, root, store, tmp_path):
    def refusal(**changes):
        env = store.environment | changes
        return loader("plan", "s3://models/all/single", status=1, env=env).stderr

    assert "SignatureDoesNotMatch. Check the secret" in refusal(AWS_SECRET_ACCESS_KEY="wrong")
    assert "InvalidAccessKeyId" in refusal(AWS_ACCESS_KEY_ID="unknown")
    assert "No credentials were found" in refusal(AWS_ACCESS_KEY_ID="")
    anonymous = store.environment | {"AWS_ACCESS_KEY_ID": ""}
    assert_same_export(loader, "s3://public", root / "sharded", tmp_path, anonymous)


def test_s3_lists_in_pages(loader, root, store, tmp_path):
    (tmp_path / "empty").touch()
    assert store.put({f"models/crowded/a {i}": tmp_path / "empty" for i in range(1100)})
    store.upload(root / "sharded", "models/crowded")
    assert_same_export(loader, "s3://models/crowded", root / "sharded", tmp_path, store.environment)


def test_huggingface_hub_finds_what_was_cached(loader, smollm, tmp_path):
    from huggingface_hub import hf_hub_download

    env = {"HF_HUB_CACHE": str(tmp_path)}
    result = loader("plan", f"hf://{SMOLLM}", "--max-memory", "cpu=1GiB", env=env, status=None)
    if "cannot read" in result.stderr:
        pytest.skip(f"the hub does not serve {SMOLLM}: {result.stderr}")
    assert " fits" in result.stdout and not os.listdir(tmp_path)
    loader(f"hf://{SMOLLM}", "--device", "cpu", "--cache", env=env)
    for name in ("config.json", "model.safetensors"):
        found = hf_hub_download(SMOLLM, name, cache_dir=tmp_path, local_files_only=True)
        assert filecmp.cmp(found, smollm / name, shallow=False)
        assert Path(found).resolve().name == (smollm / name).resolve().name
    # And the other way round: what huggingface_hub cached is not fetched again.
    report = loader.json(f"hf://{SMOLLM}", "--device", "cpu")
    assert report["profile"]["network"]["bytes"] < 100_000


@pytest.mark.full
def test_a_gguf_export_takes_its_tokenizer_from_the_url(loader, smollm, tmp_path):
    env = {"HF_HUB_CACHE": str(tmp_path / "empty")}
    found = {}
    for name, model in (("url", f"hf://{SMOLLM}"), ("disk", smollm)):
        loader("export", model, "--format", "gguf", "--out", tmp_path / name / "m.gguf", env=env)
        reader = gguf.GGUFReader(tmp_path / name / "m.gguf")
        found[name] = {k: f.contents() for k, f in reader.fields.items() if "tokenizer" in k}
        found[name] |= {tensor.name: tensor.data.tobytes() for tensor in reader.tensors}
    assert found["url"] == found["disk"] and "tokenizer.chat_template" in found["url"]


@pytest.mark.full
@pytest.mark.parametrize("split", ["--pp 4", "--tp 4 --ep 4"])
def test_a_rank_of_a_real_model_fetches_its_share(loader, split, tmp_path):
    arguments = (f"hf://{GRANITE}", "--device", "cpu", *split.split(), "--rank", 1)
    env = {"HF_HUB_CACHE": str(tmp_path)}
    result = loader("plan", *arguments, env=env, status=None)
    if "cannot read" in result.stderr:
        pytest.skip(f"the hub does not serve {GRANITE}: {result.stderr}")
    report = loader.json(*arguments, env=env)
    assert report["bytes"] <= report["profile"]["network"]["bytes"] <= 1.1 * report["bytes"]
