PYTHON ?= python3
PROJECT := {{cookiecutter.project_slug}}
BIN := $(CURDIR)/.venv/bin
INSTALLED := .venv/.installed
SIMULATE := tests/support/simulated_gpu/run
# One more than two cores have, as a test often waits for its processes.
WORKERS := -n 3 --dist loadgroup
export PATH := $(BIN):$(PATH)

.PHONY: demo test test-slow test-gpu test-lowest lint dist gpu-report

# Generate a project in demo/ and train it on two CPU processes.
demo: $(INSTALLED)
	test -d demo || "$(BIN)/cookiecutter" . --no-input project_name=Demo
	cd demo && NPROC=2 scripts/torchrun.sh --device cpu

test: $(INSTALLED)
	"$(BIN)/pytest" $(WORKERS) -m "not slow" $(ARGS)

# The cross products, SLURM and the GPU tests.
test-slow: $(INSTALLED)
	"$(BIN)/pytest" $(WORKERS) -m "slow and not gpu" $(ARGS)
	$(MAKE) test-gpu

# With the hub out of reach, as on a compute node, and on simulated GPUs where there is no real one.
test-gpu: $(INSTALLED)
	"$(BIN)/python" -c 'import torch; exit(not torch.cuda.is_available())' || simulate=$(SIMULATE); \
	HF_HUB_OFFLINE=1 $$simulate "$(BIN)/pytest" $(WORKERS) -m gpu $(ARGS)

# Both on the lowest versions that the project's pyproject.toml allows.
test-lowest: .venv-lowest/.installed
	.venv-lowest/bin/pytest $(WORKERS) $(ARGS)

# The CUDA tests, and the speed beside the scripts in peers/. It installs and fetches nothing.
gpu-report:
	$(PYTHON) benchmarks/gpu_report.py $(ARGS)

# $(call fetch,folder,repository,commit)
fetch = git init -q $1 && git -C $1 fetch -q --depth 1 https://github.com/$2 $3 && git -C $1 checkout -q FETCH_HEAD

peers:
	$(call fetch,.peers/nanoGPT,karpathy/nanoGPT,3adf61e154c3fe3fca428ad6bc3818b27a3b8291)
	$(call fetch,.peers/timm,huggingface/pytorch-image-models,aa4b5850c1543fa488abf260f18390eda46cf85d)
	rm -rf .peers/timm/timm  # so that both sides use the installed one
	mkdir -p .peers/release && git archive 0b059d4 | tar -x -C .peers/release
	mv .peers peers

# The last commit as a zip, which cookiecutter takes in place of the folder.
dist:
	mkdir -p dist
	git archive --prefix cookiecutter-torch-trainer/ -o dist/cookiecutter-torch-trainer.zip HEAD

# The launch scripts hold Jinja, so the tests run shellcheck on generated ones.
lint: $(INSTALLED)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	cd '$(PROJECT)' && "$(BIN)/mypy" --disallow-untyped-defs --cache-dir ../.mypy_cache/project
	"$(BIN)/shellcheck" .ci/run tests/support/slurm-cluster $(SIMULATE)

$(INSTALLED): requirements-dev.txt $(PROJECT)/pyproject.toml
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install -r requirements-dev.txt
	touch $@

.venv-lowest/.installed: requirements-dev.txt $(PROJECT)/pyproject.toml
	test -x .venv-lowest/bin/pip || $(PYTHON) -m venv .venv-lowest
	sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\(.*\)".*/\1==\2/p' '$(PROJECT)/pyproject.toml' \
		> .venv-lowest/constraints.txt
	.venv-lowest/bin/pip install -r requirements-dev.txt -c .venv-lowest/constraints.txt
	touch $@
