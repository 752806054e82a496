name: test

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The runner has no CUDA toolkit, so nvcc comes from NVIDIA's wheels. Without it this fails.
      - run: make test

  install:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The check holds torch twice: in the new environment, and in the one that pip builds in.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: pip install uv
      - run: python -m tools.install_check --only no_toolkit
