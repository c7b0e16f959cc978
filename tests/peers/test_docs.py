"""Runs the samples of the README and of the SDK's pages. samples.py has the conventions."""

import pytest
from samples import PAGES, run_page, samples_of
from sdk_support import installed_tree, run


@pytest.mark.parametrize("page", PAGES)
def test_every_sample_runs(page, smollm, gpt2, tmp_path, tmp_path_factory):
    samples = samples_of(page)
    assert samples
    for sample in samples:
        if sample.mark == "checkout":
            run("bash", "-n", "-c", sample.text)
    run_page(page, installed_tree(tmp_path_factory), smollm, tmp_path / "reader")
