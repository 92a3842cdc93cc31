BIN := .venv/bin
SEED ?= 1234
OUT ?= runs/quickstart

.PHONY: setup quickstart test test-slurm test-vllm lint bench-algorithms

setup: .venv/ready

.venv/ready: pyproject.toml constraints.txt scripts/setup.sh
	@scripts/setup.sh
	@touch $@

quickstart: setup
	@$(BIN)/python examples/quickstart/make_sums.py
	@PATH="$(CURDIR)/$(BIN):$$PATH" examples/quickstart/train.sh --rl-output-dir $(OUT) --seed $(SEED)

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# The file's name keeps it out of `make test`.
test-slurm: setup
	scripts/with_slurm.sh $(BIN)/pytest tests/on_slurm.py

test-vllm: setup
	scripts/with_vllm.sh $(BIN)/pytest --capture no tests/on_vllm.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	git grep -lzE --untracked '^#!.*[/ ](ba)?sh$$' -- ':!*.py' ':!*.md' | xargs -0 shellcheck

bench-algorithms: setup
	$(BIN)/python benchmarks/algorithms.py --seed $(SEED)
