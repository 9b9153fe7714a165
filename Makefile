MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 2242
ARGS ?=
PYTHON ?= python3
SANITIZED ?= tests/kernels
JOBS ?= 2

BIN := .venv/bin
INSTALLED := .venv/.installed
CLUSTER_FOLDER := .cluster
# Two files at a time. torch's idle threads would otherwise spin on the cores that the other needs.
SIDE_BY_SIDE := OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile

.PHONY: up cluster down install test test-slow test-cluster test-formats test-clients test-gpu test-sanitizer lint docs tiles options-page features-page chart

up: $(INSTALLED)  ## Serve MODEL on PORT
	@exec $(BIN)/cypris run "$(MODEL)" --host 127.0.0.1 --port $(PORT) $(ARGS)

cluster: $(INSTALLED)  ## The same in the background: an engine, three frontends, nginx and Prometheus
	@exec $(BIN)/python -m deploy.cluster up "$(CLUSTER_FOLDER)" "$(MODEL)" --host 127.0.0.1 --port $(PORT) $(ARGS)

down:  ## Stop what `make cluster` started
	@exec $(or $(wildcard $(BIN)/python),$(PYTHON)) -m deploy.cluster down "$(CLUSTER_FOLDER)"

install: $(INSTALLED)  ## Create .venv and install into it

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("Cypris needs Python 3.11 or newer: try make PYTHON=python3.12" if sys.version_info < (3, 11) else 0)'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	@touch $@

test: $(INSTALLED)  ## The quick CPU suite
	$(SIDE_BY_SIDE) -m 'not gpu and not slow and not cluster and not formats and not clients'

test-slow: $(INSTALLED)  ## Packaging, Ray, failing ranks, and compiling the kernels for each card
	$(SIDE_BY_SIDE) -m slow

test-cluster: $(INSTALLED)  ## Replicas, killed processes, and what deploy/ holds. It needs nginx and Prometheus
	$(SIDE_BY_SIDE) -m cluster

test-formats: $(INSTALLED)  ## Each checkpoint format against its own tool, which is installed into .tools
	$(BIN)/pytest -m formats tests/formats

test-clients: $(INSTALLED)  ## Real clients against a real server. The page's tests need Chromium
	$(BIN)/pytest -m clients tests/system

test-gpu: $(INSTALLED)  ## Kernels, models, graphs and pairs of features on a CUDA card
	$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "no CUDA card was found")'
	$(BIN)/pytest -m 'not slow' --ignore-glob '*/test_cpu*' tests/kernels tests/workers tests/gpu
	PAIRS=one-rank $(BIN)/pytest -n 4 --dist loadgroup tests/pairs/test_working.py
	$(BIN)/pytest -n 4 --dist loadgroup tests/pairs/test_working.py

# Without torch's caching, each tensor is an allocation of its own, so that a stray access is seen.
# A sanitized process keeps some 300 MB of the card for each test that it has run, so it gets only 20.
test-sanitizer: $(INSTALLED)  ## The kernels' tests under compute-sanitizer, which comes with the CUDA toolkit
	listed=$$($(BIN)/pytest --collect-only -q -m 'not slow and not unsanitized' --ignore-glob '*/test_cpu*' $(SANITIZED)) && \
	printf '%s\n' "$$listed" | grep '^tests/.*::' | PYTORCH_NO_CUDA_MEMORY_CACHING=1 xargs -d '\n' -n 20 -P $(JOBS) \
		compute-sanitizer --target-processes all --error-exitcode 1 --force-synchronization-limit 100 $(BIN)/python -m pytest -q

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --explicit-package-bases deploy/cluster
	$(BIN)/lint-imports

docs: $(INSTALLED)  ## Build the pages as a site, into site/. A broken link or anchor fails it
	rm -rf site
	$(BIN)/sphinx-build --quiet --nitpicky --fail-on-warning --conf-dir docs . site
	cp site/README.html site/index.html

tiles: $(INSTALLED)  ## Measure the kernels' tiles on this machine's card
	$(BIN)/python -m cypris_kernels.tuning

options-page: $(INSTALLED)  ## Rewrite docs/options.md from the typed config
	$(BIN)/python -m cypris.cli.reference > docs/options.md

features-page: $(INSTALLED)  ## Rewrite docs/features.md from the table of pairs
	$(BIN)/python -m tests.pairs.page

chart:  ## Redraw docs/speed.svg from the figures in docs/performance.md
	$(PYTHON) docs/chart.py
