PYTHON ?= python3
PROJECT := {{cookiecutter.project_slug}}
BIN := $(CURDIR)/.venv/bin
INSTALLED := .venv/.installed
export PATH := $(BIN):$(PATH)

.PHONY: demo test test-lowest lint dist

# Generate a project in demo/ and train it on two CPU processes.
demo: $(INSTALLED)
	test -d demo || "$(BIN)/cookiecutter" . --no-input project_name=Demo
	cd demo && NPROC=2 scripts/torchrun.sh --device cpu

test: $(INSTALLED)
	"$(BIN)/pytest" -n 2 --dist loadgroup $(ARGS)

# The same on the lowest versions that the project's requirements.txt allows.
test-lowest: .venv-lowest/.installed
	.venv-lowest/bin/pytest -n 2 --dist loadgroup $(ARGS)

# The last commit as a zip, which cookiecutter takes in place of the folder.
dist:
	mkdir -p dist
	git archive --prefix cookiecutter-torch-trainer/ -o dist/cookiecutter-torch-trainer.zip HEAD

# The launch scripts hold Jinja, so the tests run shellcheck on generated ones.
lint: $(INSTALLED)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	cd '$(PROJECT)' && "$(BIN)/mypy" --cache-dir ../.mypy_cache/project
	"$(BIN)/shellcheck" .ci/run tests/support/slurm-cluster

$(INSTALLED): requirements-dev.txt $(PROJECT)/requirements.txt $(PROJECT)/requirements-dev.txt
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install -r requirements-dev.txt
	touch $@

.venv-lowest/.installed: requirements-dev.txt $(PROJECT)/requirements.txt $(PROJECT)/requirements-dev.txt
	test -x .venv-lowest/bin/pip || $(PYTHON) -m venv .venv-lowest
	sed 's/>=/==/' '$(PROJECT)/requirements.txt' > .venv-lowest/constraints.txt
	.venv-lowest/bin/pip install -r requirements-dev.txt -c .venv-lowest/constraints.txt
	touch $@
