PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup train test test-slow lint servers fetch-servers

setup: .venv/.ready

.venv/.ready: pyproject.toml constraints.txt scripts/setup.sh scripts/get-server.sh
	@bash scripts/setup.sh "$(PYTHON)"
	@touch $@

train: setup
	$(BIN)/mqrl train CartPole-v1 --target-return 475 $(ARGS)

test: setup
	$(BIN)/pytest -n auto -m "not slow" $(ARGS)

test-slow: servers
	$(BIN)/pytest -n auto -m slow $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The real servers and tools that the slow tests use. Those of deploy/ need Linux.
SERVERS := redis valkey minio zeromq prometheus compose
ifeq ($(shell uname),Linux)
SERVERS += seaweedfs kubernetes bubblewrap iproute2 onnxruntime
SERVERS += $(if $(shell command -v apt-get),slurm)
endif

servers: setup fetch-servers

# Apart, so that `make --jobs` can do it while pip works.
fetch-servers:
	@for kind in $(SERVERS); do bash scripts/get-server.sh $$kind || exit; done
