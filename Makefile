# A thin front for CMake and scripts/. `make help` lists the targets.

BUILD ?= build
JOBS ?= $(shell nproc)
PREFIX ?= /usr/local
CMAKE_FLAGS ?=
FUZZ_SECONDS ?= 9
DEMO_MODEL := hf://HuggingFaceTB/SmolLM2-135M-Instruct
DEMO_SHAPE := layers=30 hidden=576 heads=9 kv_heads=3 head_dim=64 ffn=1536 vocab=49152 tied=1
PEERS := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/loader/peers
VLLM := $(dir $(PEERS))vllm
CTEST := ctest --output-on-failure --no-tests=error --parallel $(JOBS)

export LOADER_BUILD := $(abspath $(BUILD))
export JOBS

.PHONY: all demo test test-peers lint sanitize fuzz bench bench-peers gpu-bundle install clean \
        soak test-packaging sanitize-threads help everything peers-environment vllm-environment \
        test-vllm bench-vllm llama-cpp-environment
.NOTPARALLEL:

all: ## build the library, the plugins and build/bin/loader
	@scripts/build $(BUILD) loader_cli $(CMAKE_FLAGS)

demo: all ## load a small model from the hub, and keep it in the hub's cache
	@(set -x; $(BUILD)/bin/loader $(DEMO_MODEL) --cache) || { \
	    echo "Without the hub, the demo loads a generated model of the same size." >&2; \
	    scripts/build $(BUILD) make-model $(CMAKE_FLAGS) && \
	    $(BUILD)/bin/make-model $(BUILD)/demo-model $(DEMO_SHAPE) && \
	    set -x && $(BUILD)/bin/loader $(BUILD)/demo-model; }

test: everything ## run the C tests
	cd $(BUILD) && $(CTEST)

test-peers: everything peers-environment llama-cpp-environment vllm-environment ## compare with vLLM, transformers and others
	@scripts/test-peers "peers vllm" $(PYTEST_FLAGS)

test-vllm: everything vllm-environment ## only vLLM's part of that; it needs micromamba
	@scripts/test-peers vllm $(PYTEST_FLAGS)

test-packaging: everything peers-environment ## build and try the wheel from the last commit
	"$(PEERS)/bin/python" -m pytest -q -rs --durations=10 tests/peers/slow_packaging.py $(PYTEST_FLAGS)

sanitize: ## run the C tests under ASan and UBSan
	@scripts/install-packages test
	@scripts/build $(BUILD)-sanitize all $(CMAKE_FLAGS) -DLOADER_SANITIZE=address,undefined
	cd $(BUILD)-sanitize && LOADER_BUILD=$$PWD $(CTEST)

sanitize-threads: ## run the server's tests under ThreadSanitizer
	@scripts/install-packages test
	@scripts/build $(BUILD)-threads all $(CMAKE_FLAGS) -DLOADER_SANITIZE=thread
	cd $(BUILD)-threads && $(CTEST) -R server

soak: everything ## load, attach and unload 1,000 times from each of 16 clients
	LOADER_SOAK_ROUNDS=1000 $(BUILD)/bin/test_server_soak

lint: everything peers-environment ## run the formatters' checks and the linters
	@scripts/install-packages lint
	PATH="$$PATH:$(PEERS)/bin" scripts/lint

fuzz: everything ## fuzz each parser for FUZZ_SECONDS
	@scripts/install-packages fuzz
	tests/fuzz/run $(FUZZ_SECONDS)

bench: everything peers-environment llama-cpp-environment ## measure against a plain read of the same bytes
	tests/bench/run

bench-peers: everything peers-environment ## measure against other loaders
	tests/bench/run-peers

bench-vllm: everything vllm-environment ## measure a real vLLM's load_weights with each loader
	@[ ! -d "$(VLLM)" ] || "$(VLLM)/bin/python" tests/bench/bench_vllm.py

gpu-bundle: everything ## pack the GPU tests and benchmark for a machine with only a driver
	tests/gpu/bundle

install: everything ## install under PREFIX
	cmake --install $(BUILD) --prefix "$(PREFIX)"

clean: ## remove what was compiled
	@for folder in $(BUILD) $(BUILD)-sanitize $(BUILD)-threads; do \
	    [ ! -f "$$folder/CMakeCache.txt" ] || cmake --build "$$folder" --target clean; done

help: ## list the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-15s %s\n", $$1, $$2 }' Makefile

everything:
	@scripts/install-packages test
	@scripts/build $(BUILD) all $(CMAKE_FLAGS)

peers-environment:
	@scripts/peers-environment
	@scripts/seaweedfs-environment

llama-cpp-environment: peers-environment
	@scripts/llama-cpp-environment

vllm-environment:
	@scripts/vllm-environment
