PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: serve test test-fast lint format bench

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@# CUDA builds of torch pin a Triton of their own. Beside a CPU build, the tests get the oldest that we support.
	[ $$(uname) != Linux ] || $(BIN)/pip show --quiet triton 2>/dev/null || $(BIN)/pip install --quiet triton==3.6.0
	touch $@

# For example: make serve ARGS="HuggingFaceTB/SmolLM2-360M-Instruct --port 8001"
serve: $(INSTALLED)
	$(BIN)/sharpserve serve $(ARGS)

# One thread for each worker, since the kernels' threads spin while they wait.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-fast: $(INSTALLED)
	$(BIN)/pytest -m 'not (slow or gpu or ray or docker or browser)' $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# The table in docs/performance.md, which says how to name the peers in ARGS.
bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.compare $(ARGS)

CLIENTS := tests/clients
.PHONY: test-clients soak

# The clients pin libraries that the server uses too, so they get an environment of their own.
$(CLIENTS)/.venv/.installed: $(CLIENTS)/requirements.txt $(CLIENTS)/package.json
	$(PYTHON) -m venv $(CLIENTS)/.venv
	$(CLIENTS)/.venv/bin/pip install --quiet torch==2.13.0
	$(CLIENTS)/.venv/bin/pip install --quiet --requirement $(CLIENTS)/requirements.txt
	npm install --prefix $(CLIENTS) --no-package-lock --no-audit --no-fund --loglevel error
	touch $@

test-clients: $(INSTALLED) $(CLIENTS)/.venv/.installed
	$(CLIENTS)/.venv/bin/pytest $(CLIENTS) $(ARGS)

soak: $(INSTALLED)
	$(BIN)/python -m benchmarks.soak $(ARGS)

include $(wildcard benchmarks/*.mk tests/*/*.mk)
