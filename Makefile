PYTHON ?= python3
BIN := .venv/bin
# CI adds gym, which needs a C compiler.
EXTRAS ?= train,serve,dev

.PHONY: demo test test-vllm lint

demo: .venv/installed
	$(BIN)/sys3 demo --demo_world thinker

# Tiny models gain little from threads, so each test process gets one.
# Files run in the order that tests/conftest.py sets.
test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -m "not vllm" -n 2 --dist loadfile --no-loadscope-reorder

test-vllm: .venv-vllm/installed
	. scripts/vllm_cpu.env && OMP_NUM_THREADS=1 .venv-vllm/bin/pytest -m vllm

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[$(EXTRAS)]'
	touch $@

.venv-vllm/installed: pyproject.toml constraints.txt scripts/vllm_cpu_env.sh scripts/vllm_cpu_patch.py
	PYTHON=$(PYTHON) scripts/vllm_cpu_env.sh
	touch $@
