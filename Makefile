BIN := .venv/bin
SEED ?= 1234
OUT ?= runs/quickstart
# For the GPU targets, which install nothing and so work without a network.
PYTHON ?= $(firstword $(wildcard $(BIN)/python) python3)
IN_CHECKOUT := PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" HF_HUB_OFFLINE=1 $(PYTHON)
GSM8K ?= $(wildcard ../shared/data/gsm8k_train_first2000.jsonl)
CHECKS ?= defaults,gradients,sampler,learning,graphs,fp8,offload,training-graphs
GPU_CODE := $(patsubst %,tests/test_%.py,transformer_engine preflight stages graphs kernels sampler_kernel decoding_kernels \
	delta_kernel gpu_architectures gpu_attention gpu_flags gpu_defaults inference_layers budget offload plan_memory)
OF_FAMILIES := $(patsubst %,tests/test_%.py,architectures delta_generation lora_layers qwen_images)
WITH_TRANSFORMERS := $(patsubst %,tests/test_%.py,model_folders prompts as_trained families lora formats) tests/with_mistral_common.py

# Containers often set this. The tests start thousands of processes, and each would compile what it imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup quickstart test test-gpu-code test-plain-kernels test-slurm test-docs test-report test-vllm test-gpu lint bench bench-algorithms bench-gpu

setup: .venv/ready

.venv/ready: pyproject.toml constraints.txt scripts/setup.sh
	@scripts/setup.sh
	@touch $@

quickstart: setup
	@$(BIN)/python examples/quickstart/make_sums.py
	@PATH="$(CURDIR)/$(BIN):$$PATH" examples/quickstart/train.sh --rl-output-dir $(OUT) --seed $(SEED)

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(addprefix --ignore ,$(GPU_CODE) $(OF_FAMILIES))

# The GPU's code, as far as a CPU can check it.
test-gpu-code: .venv/fla/ready
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(GPU_CODE) tests/with_fla.py

.venv/fla/ready: .venv/ready
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target .venv/fla fla-core==0.6.2
	@touch $@

# Each model family against transformers: on one rank, under parallel layouts, with LoRA and images, and at its published size.
.PHONY: test-families
test-families: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile tests/of_families.py $(OF_FAMILIES)

# Sampling, generation and the parallel layouts without the CPU's C++ kernels, so that a layer decodes through Megatron's
# code, as on a GPU. The first file checks that they are off.
test-plain-kernels: setup
	MEGATRON_RL_CPU_KERNELS=0 $(BIN)/pytest --numprocesses 2 --dist loadfile \
		-k 'not a_tiny_model_learns' tests/without_cpu_kernels.py $(patsubst %,tests/test_%.py,sampler generation layouts)

# What depends on transformers' version, with the oldest that pyproject.toml allows. mistral-common is installed
# beside it, as it is wherever vLLM is.
.PHONY: test-oldest
test-oldest: .venv/oldest/ready
	.venv/oldest/bin/pytest --numprocesses 2 --dist loadfile $(WITH_TRANSFORMERS)

.venv/oldest/ready: .venv/ready
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv/oldest
	grep -E '^(megatron-core|torch|pytest)' constraints.txt | $(BIN)/uv pip install --quiet --compile-bytecode \
		--python .venv/oldest/bin/python --constraint - --editable . pytest pytest-xdist peft psutil \
		mistral-common==1.13.1 "$$(grep -o 'transformers>=[0-9.]*' pyproject.toml | tr '>' =)"
	@touch $@

# Every command in the README and the docs, and scripts that use the Python API, on tiny models.
.PHONY: test-docs
test-docs: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile tests/in_docs.py tests/from_python.py

# The file's name keeps it out of `make test`.
test-slurm: setup
	scripts/with_slurm.sh $(BIN)/pytest tests/on_slurm.py

# Needs chromium and chromedriver.
test-report: setup
	$(BIN)/pytest tests/in_browser.py

test-vllm: setup
	scripts/with_vllm.sh $(BIN)/pytest --capture no tests/on_vllm.py tests/on_vllm_images.py tests/on_vllm_pushes.py

# Real tiny runs that are made to fail in each way, and healthy ones. SEEDS="11 12" chooses their seeds.
.PHONY: test-diagnosis
test-diagnosis: setup
	$(BIN)/pytest --capture no tests/on_failing_runs.py

# Rehearses every shipped recipe, and prints how long each took.
.PHONY: test-recipes
test-recipes: setup
	$(BIN)/pytest --capture no tests/on_recipes.py

.PHONY: test-ecosystems
test-ecosystems: setup
	scripts/with_ecosystems.sh $(BIN)/pytest tests/on_ecosystems.py

# The kernels' tests run whatever the checks find, since they may say why.
test-gpu:
	@$(IN_CHECKOUT) -m megatron_rl preflight --allow-skips --both-layers --checks $(CHECKS) $(FLAGS); status=$$?; \
	if [ $$status = 2 ]; then exit 2; \
	elif $(PYTHON) -c 'import pytest' 2>/dev/null; then $(IN_CHECKOUT) -m pytest -q tests/test_*kernel*.py; \
	else echo "skipped the kernels' tests: pytest is missing"; fi && exit $$status

# What `python -m benchmarks.stages` needs on a GPU machine with no network.
.PHONY: gpu-wheels
gpu-wheels:
	scripts/pack_wheels.sh

# Those stages on the CPU, with that machine's versions.
.PHONY: test-gpu-rehearsal
test-gpu-rehearsal: setup
	scripts/rehearse.sh $(FLAGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	git grep -lzE --untracked '^#!.*[/ ](ba)?sh$$' -- ':!*.py' ':!*.md' | xargs -0 shellcheck

bench: setup
	scripts/with_trl.sh scripts/with_vllm.sh $(BIN)/python -m benchmarks.speed \
		$(if $(GSM8K),--gsm8k $(GSM8K)) $(if $(PARTS),--parts $(PARTS)) $(if $(RUNS),--runs $(RUNS))
	$(if $(PARTS),,$(BIN)/python benchmarks/many_ranks.py)
	$(if $(PARTS),,$(MAKE) bench-host bench-budget bench-agents bench-generator-ranks $(if $(GSM8K),bench-post-training))

.PHONY: bench-host bench-budget
bench-host: setup
	$(BIN)/python -m benchmarks.host_time $(if $(AGAINST),--against $(AGAINST))

bench-budget: setup
	$(BIN)/python -W ignore -m benchmarks.budget

.PHONY: bench-agents
bench-agents: setup
	$(BIN)/python -m benchmarks.agents

.PHONY: bench-generator-ranks
bench-generator-ranks: setup
	$(BIN)/python -m benchmarks.generator_ranks
	$(BIN)/python -m benchmarks.simulated_cluster --choices

.PHONY: bench-post-training
bench-post-training: setup
	scripts/with_trl.sh $(BIN)/python -m benchmarks.post_training --gsm8k "$(GSM8K)" $(if $(RUNS),--runs $(RUNS))

bench-algorithms: setup
	$(BIN)/python benchmarks/algorithms.py --seed $(SEED)

bench-gpu:
	@$(IN_CHECKOUT) benchmarks/gpu.py $(FLAGS)
