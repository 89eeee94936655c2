name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: pyproject.toml
      # make adds the rest to this environment. The CPU build saves gigabytes of CUDA libraries, but comes
      # without Triton, which the tests need to interpret and compile the kernels. Raise the two together.
      - name: Install torch for the CPU, and its Triton
        run: |
          python -m venv .venv
          .venv/bin/pip install --upgrade pip
          .venv/bin/pip install --index-url https://download.pytorch.org/whl/cpu 'torch==2.14.*' torchvision
          .venv/bin/pip install 'triton==3.8.*'
      - run: .ci/run
