# Each target creates .venv and installs what it needs, again only when the dependencies change.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# For a quicker installer: make test INSTALL="uv pip install --python .venv"
INSTALL ?= $(BIN)/python -m pip install --quiet
DEMO := runs/demo
PYTEST := -m pytest -n 2 --dist loadfile

PYTHONS := 3.11 3.12 3.13
LOCKS := $(PYTHONS:%=locks/%.txt)
# The environment may have been made by another Python than $(PYTHON). With LOCK= nothing is pinned.
LOCK = locks/$(shell $(BIN)/python -c 'import sys; print(*sys.version_info[:2], sep=".")').txt
# A universal lock has markers for what differs between systems, so it serves macOS and Arm too.
COMPILE = .venv-lock/bin/uv pip compile setup.cfg --python .venv-lock --quiet --universal --no-annotate \
	--constraint .ci/held-back.txt --custom-compile-command "make lock" $(ARGS)

# $(call install,INSTALLER,LOCK,PROJECT). An isolated build would take the newest setuptools, whatever the lock says.
install = $(if $2,$1 --constraint $2 setuptools && $1 --constraint $2 --no-build-isolation,$1) --editable '$3'

.PHONY: demo docs test test-quick test-slow test-all test-gpu test-oldest lint lock

demo: $(VENV)/installed-base
	$(BIN)/tfrl train ppo CartPole-v1 --seed 0 --out $(DEMO) --overwrite
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python examples/serve.py $(DEMO)/saved_model

# Into site/. A broken link, a page that the navigation lacks, or a faulty docstring fails it.
# The reference's signatures are laid out by the ruff on the PATH.
docs: $(VENV)/installed-dev
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build $(ARGS)

test: $(VENV)/installed-test
	$(BIN)/python $(PYTEST) -m "not slow" $(ARGS)

# Ray, several devices, the manual's code, and runs that must learn.
test-slow: $(VENV)/installed-test
	$(BIN)/python $(PYTEST) -m slow $(ARGS)

test-all: $(VENV)/installed-test
	$(BIN)/python $(PYTEST) $(ARGS)

test-quick: $(VENV)/installed-test
	$(BIN)/python $(PYTEST) -m "not slow and not medium" $(ARGS)

# It fails where TensorFlow sees no GPU. One process, since each takes all of a GPU's memory.
test-gpu: $(VENV)/installed-test
	$(BIN)/python -m pytest tests/test_on_a_gpu.py --device gpu $(ARGS)

# That TensorFlow convolves channels_first only with oneDNN, which it leaves off on some CPUs.
test-oldest: .venv-oldest/installed
	TF_ENABLE_ONEDNN_OPTS=1 .venv-oldest/bin/python $(PYTEST) -m "not slow" $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Keeps each pin that still fits setup.cfg. To take the newest releases: make lock ARGS=--upgrade
# uv solves for every later Python too, so the lower bounds are held only on those where they can be met.
lock: .venv-lock/installed
	for python in $(PYTHONS); do \
		$(COMPILE) --python-version $$python --all-extras --output-file locks/$$python.txt || exit; \
	done
	sed 's/$$/ ; python_version < "3.13"/' .ci/oldest.txt >.venv-lock/oldest.txt
	$(COMPILE) --python-version 3.11 --extra test --constraint .venv-lock/oldest.txt --output-file locks/oldest.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))' || \
		{ echo "tfrl needs Python 3.11 to 3.13. Name one, as in: make demo PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

# Each set of extras holds the ones before it.
$(VENV)/installed-base: setup.cfg $(LOCKS) | $(BIN)/python
	$(call install,$(INSTALL),$(LOCK),.)
	@touch $@

$(VENV)/installed-test: setup.cfg $(LOCKS) | $(BIN)/python
	$(call install,$(INSTALL),$(LOCK),.[test])
	@touch $(VENV)/installed-base $@

$(VENV)/installed-dev: setup.cfg $(LOCKS) | $(BIN)/python
	$(call install,$(INSTALL),$(LOCK),.[dev])
	@touch $(VENV)/installed-base $(VENV)/installed-test $@

.venv-oldest/installed: setup.cfg locks/oldest.txt
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 12))' || \
		{ echo "The oldest TensorFlow needs Python 3.11 or 3.12: make test-oldest PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv --clear .venv-oldest
	$(call install,.venv-oldest/bin/python -m pip install --quiet,locks/oldest.txt,.[test])
	@touch $@

# Apart from .venv, which cannot be installed while its lock is out of date.
.venv-lock/installed: Makefile
	$(PYTHON) -m venv --clear .venv-lock
	.venv-lock/bin/python -m pip install --quiet uv==0.13.15
	@touch $@
