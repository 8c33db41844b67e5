PYTHON ?= python3
BIN := .venv/bin
# Tests start many processes, which would each compile every package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint clean

demo: .venv/has-demo
	$(BIN)/meanbit demo

test: .venv/has-all,dev
	OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

lint: .venv/has-all,dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf .venv

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.PRECIOUS: .venv/has-%
.venv/has-%: pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraints constraints.txt --editable ".[$*]"
	touch $@
