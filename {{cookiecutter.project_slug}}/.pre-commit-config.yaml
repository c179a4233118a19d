# Run `pre-commit install` once. The tools are those of the `dev` extra in pyproject.toml, from
# .venv if there is one, so that a commit works without activating it.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: sh -c 'PATH=.venv/bin:$PATH ruff check --fix --force-exclude "$@"' --
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: sh -c 'PATH=.venv/bin:$PATH ruff format --force-exclude "$@"' --
        language: system
        types: [python]
      - id: shellcheck
        name: shellcheck
        entry: sh -c 'PATH=.venv/bin:$PATH shellcheck "$@"' --
        language: system
        files: \.(sh|sbatch)$
