"""`make test-vllm` runs these tests with the Python of vLLM's environment."""

import os

from engine import VARIABLES

os.environ.update(VARIABLES)


def pytest_configure(config):
    config.addinivalue_line("markers", "full: run by `make test-vllm`, and left out of CI")
