# Each target creates .venv and installs what it needs, again only when the dependencies change.
PYTHON ?= python3
BIN := .venv/bin
# For a quicker installer: make test INSTALL="uv pip install --python .venv"
INSTALL ?= $(BIN)/python -m pip install --quiet
DEMO := runs/demo
PYTEST := -m pytest -n 2 --dist loadfile

.PHONY: demo test test-quick test-slow test-all test-oldest lint

demo: .venv/installed-base
	$(BIN)/tfrl train ppo CartPole-v1 --seed 0 --out $(DEMO) --overwrite
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python examples/serve.py $(DEMO)/saved_model

test: .venv/installed-test
	$(BIN)/python $(PYTEST) -m "not slow" $(ARGS)

# Ray, several devices, the manual's code, and runs that must learn.
test-slow: .venv/installed-test
	$(BIN)/python $(PYTEST) -m slow $(ARGS)

test-all: .venv/installed-test
	$(BIN)/python $(PYTEST) $(ARGS)

test-quick: .venv/installed-test
	$(BIN)/python $(PYTEST) -m "not slow and not medium" $(ARGS)

# That TensorFlow convolves channels_first only with oneDNN, which it leaves off on some CPUs.
test-oldest: .venv-oldest/installed
	TF_ENABLE_ONEDNN_OPTS=1 .venv-oldest/bin/python $(PYTEST) -m "not slow" $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))' || \
		{ echo "tfrl needs Python 3.11 to 3.13. Name one, as in: make demo PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv .venv

# Each set of extras holds the ones before it.
.venv/installed-base: setup.cfg | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

.venv/installed-test: setup.cfg | $(BIN)/python
	$(INSTALL) --editable '.[test]'
	@touch .venv/installed-base $@

.venv/installed-dev: setup.cfg | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	@touch .venv/installed-base .venv/installed-test $@

.venv-oldest/installed: setup.cfg .ci/oldest.txt
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 12))' || \
		{ echo "The oldest TensorFlow needs Python 3.11 or 3.12: make test-oldest PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv --clear .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet --constraint .ci/oldest.txt --editable '.[test]'
	@touch $@
