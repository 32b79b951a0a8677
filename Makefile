PYTHON ?= python3
VENV ?= .venv
PIP_FLAGS ?=
# A file's tests stay in one process, so that what they share is made once.
PYTEST = $(VENV)/bin/python -m pytest --numprocesses logical --maxprocesses 4 --dist loadfile

.PHONY: venv demo quick test lint

venv: $(VENV)/.installed

demo: $(VENV)/.installed
	$(VENV)/bin/gtrain train

# No real graphs, and none of the tests that start many processes or spill to disk. .ci/lowest runs the same.
quick: $(VENV)/.installed
	env -u GTRAIN_DATA $(PYTEST) -q @tests/quick.txt

test: $(VENV)/.installed
	$(PYTEST)

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

$(VENV)/.installed: pyproject.toml constraints.txt
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable '.[dev]'
	touch $@
