"""The plugin's `lora`, `url` and `server`, against the default loader on an ordinary folder."""

import pytest
import variants
from engine import in_ci, needs, ours, parameters

SETTINGS = {"tp 1": {}, "tp 2": {"tp": 2}, "float32": {"args": {"dtype": "float32"}}}
COUNTING = {"call": "scenarios:counting_reads"}
RELOADING = {"call": "scenarios:reloading"}


def adapter_jobs(stock, family, setting):
    base, adapter, merged = stock.once(variants.adapted, family)
    job = SETTINGS.get(setting, {})
    server = {"server": stock.server} if setting == "server" else {}
    with_adapter = ours(job | {"model": base}, lora=adapter, **server)
    return [job | {"model": base}, job | {"model": merged}, with_adapter]


@needs(adapter_jobs)
@pytest.mark.parametrize("setting", in_ci([*SETTINGS, "server"], ["tp 2"]))
# gpt2 is stored transposed, no plugin knows cohere, and gemma3 has other names in memory.
@pytest.mark.parametrize("family", in_ci(["qwen2", "gpt2", "cohere", "gemma3"], ["qwen2"]))
def test_an_adapter_gives_what_peft_merges(family, setting, results):
    base, merged, found = map(parameters, results)
    assert base != merged == found


def remote_job(stock, **job):
    """Its folder has only the configuration."""
    return job | {"model": stock.once(variants.without_weights, stock.model("mixtral"))}


def url_jobs(stock, scheme):
    model, job = stock.model("mixtral"), remote_job(stock, tp=2)
    if scheme == "http":
        return [stock.job("mixtral", 2), ours(job, url=stock.http_url(model))]
    stock.s3.upload(model, "models/mixtral")
    job["env"] = stock.s3.environment
    return [stock.job("mixtral", 2), ours(job, url="s3://models/mixtral")]


@needs(url_jobs)
@pytest.mark.parametrize("scheme", in_ci(["http", "s3"], ["http"]))
def test_weights_come_from_a_url(scheme, results):
    expected, found = map(parameters, results)
    assert found == expected


def stored_head_jobs(stock, equal):
    model, job = stock.once(variants.tied_with_head, equal), {"processed": True}
    bare = job | {"model": stock.once(variants.without_weights, model)}
    return [job | {"model": model}, ours(bare, url=model)]


@needs(stored_head_jobs)
@pytest.mark.parametrize("equal", in_ci([False, True], [False]))
def test_a_head_at_the_url_overrules_a_configuration_that_ties_it(equal, results):
    (expected,), (found,) = map(parameters, results)
    assert ("lm_head.weight" in expected) != equal
    assert found == expected


def url_reload_jobs(stock, weights_path):
    first, second = stock.model("mixtral"), stock.once(variants.reseeded, "mixtral")
    path = {"none": None, "folder": second, "url": stock.http_url(second)}[weights_path]
    return [
        RELOADING | {"model": first, "second": path and second},
        ours(remote_job(stock, **RELOADING, second=path), url=stock.http_url(first)),
    ]


@needs(url_reload_jobs)
@pytest.mark.parametrize("weights_path", in_ci(["none", "folder", "url"], []))
def test_a_reload_takes_its_own_path_before_the_url(weights_path, results):
    expected, found = map(parameters, results)
    assert found == expected


def draft_jobs(stock, method):
    """The options are the main model's. Draft layers are in its files, and EAGLE has its own."""
    speculative = {"method": method, "num_speculative_tokens": 1}
    if method == "eagle":
        main, adapter, _ = stock.once(variants.adapted, "llama")
        speculative["model"], extra = stock.once(variants.eagle), {"lora": adapter}
    else:
        main, extra = stock.once(variants.with_draft_layer), {}
    job = {"call": "scenarios:drafting", "args": {"speculative_config": speculative}}
    bare = job | {"model": stock.once(variants.without_weights, main)}
    return [job | {"model": main}, ours(bare, url=main, **extra)]


@needs(draft_jobs)
@pytest.mark.parametrize("method", in_ci(["eagle", "mtp"], []))
def test_a_draft_model_has_the_default_loaders_parameters(method, results):
    expected, found = map(parameters, results)
    assert found == expected


def restart_jobs(stock):
    job = COUNTING | {"model": stock.model("granitemoe"), "server": stock.server}
    starts = [ours(job | {"tp": tp}, server=stock.server) for tp in (1, 2)]
    return [stock.job("granitemoe", 1), stock.job("granitemoe", 2), *starts]


@needs(restart_jobs)
def test_a_restart_through_the_server_reads_no_weights_at_any_split(results, stock):
    whole, split, start, restart = results
    assert (parameters(start), parameters(restart)) == (parameters(whole), parameters(split))
    size = (stock.model("granitemoe") / "model.safetensors").stat().st_size
    assert start[0]["read"] >= size
    for rank in restart:
        assert rank["read"] < size / 20  # headers and the socket's messages
        assert rank["warnings"] == []


def server_down_jobs(stock):
    job = stock.job("granitemoe")
    return [job, ours(job | COUNTING, server=stock.folder / "no-socket")]


@needs(server_down_jobs)
def test_without_its_server_it_warns_and_reads_the_files(results):
    expected, found = results
    assert parameters(found) == parameters(expected)
    (warning,) = found[0]["warnings"]
    assert warning.startswith("reading the files, as the server at") and "no-socket" in warning
