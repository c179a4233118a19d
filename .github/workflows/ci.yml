name: ci
on: [push, pull_request]
permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm  # the SLURM tests need Debian and root
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0  # a test updates a project from the last release
      - uses: mamba-org/setup-micromamba@v2  # .ci/run gets actionlint through it
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run
