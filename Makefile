PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup train test lint servers

setup: .venv/.ready

.venv/.ready: pyproject.toml constraints.txt scripts/setup.sh scripts/get-server.sh
	@bash scripts/setup.sh "$(PYTHON)"
	@touch $@

train: setup
	$(BIN)/mqrl train CartPole-v1 --target-return 475 $(ARGS)

test: setup
	$(BIN)/pytest -m "not slow" $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The real servers that the slow tests run on.
servers: setup
	@bash scripts/get-server.sh redis
	@bash scripts/get-server.sh valkey
	@bash scripts/get-server.sh minio
