name: checks
on: [push, pull_request]
permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: pyproject.toml
      - run: pip install -r requirements-dev.txt
      - run: ruff check .
      - run: mypy
      - run: shellcheck scripts/*.s*
      - run: pytest
