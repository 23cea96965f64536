PYTHON ?= python3
BIN := .venv/bin
CODE := ds_train tests benchmarks examples setup.py

.PHONY: install demo test format

install: .venv/installed

.venv/installed: pyproject.toml setup.py constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/ds-train train lumina/tiny

test: install
	$(BIN)/ruff check $(CODE)
	$(BIN)/ruff format --check $(CODE)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python -m compileall -q ds_train
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

format: install
	$(BIN)/ruff check --fix-only --quiet $(CODE)
	$(BIN)/ruff format $(CODE)
