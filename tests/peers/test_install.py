"""The installed tree after a move, the Debian package, and the examples built against them."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors import safe_open
from sdk_support import BUILD, ROOT, SMOLLM_TENSORS, installed_tree, run, weightloader
from weightloader.torch import from_pretrained

BUILT_IN = {source.stem for source in (ROOT / "plugins").rglob("*.c")}


@pytest.fixture
def prefix(tmp_path_factory):
    return installed_tree(tmp_path_factory)


def library_folder(prefix):
    return next(prefix.glob("lib*/**/libloader.so.1")).parent


def assert_loads_by_itself(prefix, model):
    program = prefix / "bin" / "loader"
    report = json.loads(run(program, model, "--json", cwd="/"))
    assert (report["plugin"], report["tensors"]) == ("llama", SMOLLM_TENSORS)
    plugins = json.loads(run(program, "plugins", "--json"))["plugins"]
    assert {plugin["name"] for plugin in plugins} == BUILT_IN
    assert all(Path(plugin["path"]).resolve().is_relative_to(prefix) for plugin in plugins)
    assert f"libloader.so.1 => {prefix}/" in run("ldd", program)


def build_example(name, prefix, folder):
    source = shutil.copytree(prefix / "share" / "loader" / "examples" / name, folder / name)
    run("cmake", "-S", source, "-B", folder / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", folder / "build")
    return folder / "build"


def test_the_moved_tree_loads_a_real_model(prefix, smollm):
    assert_loads_by_itself(prefix, smollm)
    assert [path.name for path in (prefix / "bin").iterdir()] == ["loader"]
    binaries = {path.name.split(".")[0] for path in prefix.rglob("*.so*")}
    assert binaries == {"libloader", *BUILT_IN}
    for path in [*prefix.rglob("*.cmake"), *prefix.rglob("*.pc")]:
        assert not re.search(f"{re.escape(str(ROOT))}/|/first/", path.read_text()), path


def test_the_debian_package_loads_a_real_model(smollm, tmp_path):
    if not shutil.which("dpkg-shlibdeps"):
        pytest.skip("dpkg-dev is not installed")
    run("cpack", "-B", tmp_path, cwd=BUILD)
    (package,) = tmp_path.glob("loader_*.deb")
    depends = run("dpkg-deb", "--field", package, "Depends")
    assert all(name in depends for name in ("libuv1", "libjansson", "libmicrohttpd", "libc6"))
    assert not re.search("cuda|loader|python", depends)
    run("dpkg-deb", "--extract", package, tmp_path / "root")
    assert_loads_by_itself(tmp_path / "root" / "usr", smollm)
    assert (tmp_path / "root/usr/share/zsh/vendor-completions/_loader").is_file()
    assert (tmp_path / "root/usr/share/man/man1/loader.1.gz").is_file()


def test_the_server_example_builds_with_cmake_and_with_pkg_config(prefix, smollm, tmp_path):
    with safe_open(smollm / "model.safetensors", "pt") as file:
        expected = file.get_slice("model.embed_tokens.weight")[17, :4].float()
    libraries = library_folder(prefix)
    flags = run("pkg-config", "--cflags", "--libs", libraries / "pkgconfig" / "loader.pc").split()
    build = build_example("server", prefix, tmp_path)
    run("cc", "server/server.c", *flags, f"-Wl,-rpath,{libraries}", "-o", "plain", cwd=tmp_path)
    for program in (build / "weight-server", tmp_path / "plain"):
        row, refusal = run(program, smollm, "threads", 2, input="17\n-1\n").splitlines()
        assert torch.equal(torch.tensor([float(word) for word in row.split()]), expected)
        assert refusal.startswith("error")


def test_the_man_page_has_every_command_and_option(prefix):
    page = prefix / "share" / "man" / "man1" / "loader.1"
    assert run("sh", "-c", f"groff -man -Tascii -ww -z {page} 2>&1") == ""
    entries = re.findall(r"^\.TP\n\.B (\S+)", page.read_text().replace("\\-", "-"), re.M)
    shown = run(prefix / "bin" / "loader", "--help")
    commands = re.findall(r"^  (\w+)", shown.split("Commands")[1].split("\n\n")[0], re.M)
    flags = re.findall(r"^  (--\S+)", shown, re.M)
    assert "load" in commands and "--dtype" in flags
    assert entries[: len(commands + flags)] == commands + flags


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("loader ex", ["export"]),
        ("loader plugins c", ["check"]),
        ("loader export model --max-s", ["--max-shard-size"]),
        ("loader model --dtype b", ["bf16"]),
        ("loader --plugin gpt-", ["gpt-neox", "gpt-oss"]),
    ],
)
def test_bash_completes(prefix, line, expected, tmp_path):
    script = f"""
        PATH={prefix}/bin:$PATH; . {prefix}/share/bash-completion/completions/loader
        COMP_WORDS=({line}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
        _loader loader "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[@]}}"
    """
    assert run("bash", "-c", script, cwd=tmp_path).split() == expected


def test_zsh_completes(prefix, tmp_path):
    if not shutil.which("zsh"):
        pytest.skip("zsh is not installed")
    # In a terminal of its own, where `loader` is printed once completed, and not run.
    script = rf"""
        zmodload zsh/zpty; zpty shell zsh -f -i
        zpty -w shell 'path=({prefix}/bin $path); fpath=({prefix}/share/zsh/site-functions $fpath)'
        zpty -w shell 'autoload compinit; compinit -u -D; bindkey -e'
        zpty -w shell $'loader expo\tmodel --max-sh\t1 --dtype b\t\C-aprint -l '
        zpty -w shell 'print FINI""SHED'
        zpty -r shell output '*FINISHED*'; print -r -- $output
    """
    lines = run("zsh", "-fc", script, cwd=tmp_path, timeout=60).split()
    assert {"export", "--max-shard-size=1", "bf16"} <= set(lines)


def gpt2_logits(ranks, tokens):
    """A tensor-parallel forward pass over the fused layout; a sum stands for each all-reduce."""
    model, functional = ranks[0].info["model"], torch.nn.functional
    ranks = [{name: torch.from_dlpack(item) for name, item in rank.items()} for rank in ranks]
    first = ranks[0]

    def norm(x, name):
        scale, shift = first[f"{name}.weight"], first[f"{name}.bias"]
        return functional.layer_norm(x, scale.shape, scale, shift, model["norm_eps"])

    def linear(x, rank, name):
        return x @ rank[f"{name}.weight"] + rank[f"{name}.bias"]

    def attend(x, rank, name):
        qkv = linear(x, rank, f"{name}.qkv").view(len(x), 3, -1, model["head_dim"])
        heads = functional.scaled_dot_product_attention(*qkv.permute(1, 2, 0, 3), is_causal=True)
        return heads.transpose(0, 1).flatten(1) @ rank[f"{name}.out.weight"]

    def feed(x, rank, name):
        inner = functional.gelu(linear(x, rank, f"{name}.up"), approximate="tanh")
        return inner @ rank[f"{name}.down.weight"]

    x = torch.cat([rank["embedding"] for rank in ranks])[tokens]
    x = x + first["position_embedding"][: len(tokens)]
    for layer in range(model["layers"]):
        for block, last, step in (("attn", "out", attend), ("ffn", "down", feed)):
            name = f"layers.{layer}.{block}"
            normed = norm(x, f"{name}_norm")
            x = x + sum(step(normed, rank, name) for rank in ranks) + first[f"{name}.{last}.bias"]
    x = norm(x, "final_norm")
    return torch.cat([x @ rank["lm_head"].T for rank in ranks], 1)[:, : model["vocab"]]


@torch.inference_mode()
def test_the_gpt2_example_gives_transformers_logits(prefix, gpt2, tmp_path):
    build = build_example("gpt2", prefix, tmp_path)
    run(prefix / "bin" / "loader", "plugins", "check", build / "gpt2.so", gpt2)
    tokens = torch.tensor([464, 3139, 286, 4881, 318, 50256, 25129])
    expected = transformers.AutoModelForCausalLM.from_pretrained(gpt2)(tokens[None]).logits[0]

    model = from_pretrained(gpt2, plugin_dir=build, device="cpu")
    torch.testing.assert_close(model(tokens[None]).logits[0], expected)
    for tp in (1, 2):
        weights = weightloader.load(gpt2, plugin_dir=build, device="cpu", tp=tp)
        assert weights["layers.0.attn.qkv.weight"].shape == (768, 3 * 768 // tp)
        logits = gpt2_logits([weights.of_rank(rank) for rank in weights.ranks], tokens)
        print(f"tp {tp}: largest difference {(logits - expected).abs().max():.2e}")
        torch.testing.assert_close(logits, expected, rtol=1e-5, atol=1e-3)
