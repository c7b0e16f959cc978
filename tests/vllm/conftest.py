"""`make test-vllm` runs these tests with the Python of vLLM's environment.

Starting vLLM is what takes time, so it starts once. A test says with `@needs` which jobs it looks
at; the jobs of all selected tests run together, and equal jobs run once.
"""

import json
import os
import sys
from contextlib import ExitStack

import pytest
from engine import BUILD, HERE, VARIABLES, load_models, require_vllm

os.environ.update(VARIABLES)
sys.path += [str(HERE.parent / "peers"), str(BUILD / "python")]


def pytest_configure(config):
    config.addinivalue_line("markers", "full: run by `make test-peers`, and left out of CI")


@pytest.fixture(scope="session")
def stock(tmp_path_factory):
    require_vllm()
    from stock import Stock

    with ExitStack() as servers:
        yield Stock(tmp_path_factory.mktemp("vllm"), servers)


@pytest.fixture(scope="session")
def results_by_test(request, stock):
    def key(job):
        return json.dumps(job, default=str, sort_keys=True)

    jobs, failures = {}, {}
    for test in request.session.items:
        if make_jobs := getattr(getattr(test, "function", None), "make_jobs", None):
            arguments = test.callspec.params if hasattr(test, "callspec") else {}
            try:
                jobs[test] = make_jobs(stock, **arguments)
            except (Exception, pytest.skip.Exception) as error:
                failures[test] = error
    ran = load_models({key(job): job for own in jobs.values() for job in own})
    return failures | {test: [ran[key(job)] for job in own] for test, own in jobs.items()}


@pytest.fixture
def results(request, results_by_test):
    """For each job of this test, a list with each rank's result."""
    own = results_by_test[request.node]
    if isinstance(own, BaseException):
        raise own
    return own
