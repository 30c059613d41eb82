# The tests on the systems that .ci/run does not cover.
name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        system: [windows-latest, macos-latest, ubuntu-24.04-arm]
        python: ["3.12", "3.13"] # on macOS, the first has the training engine
    runs-on: ${{ matrix.system }}
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    env:
      ORT_DISABLE_TELEMETRY: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Install as a user would, and run the demo
        run: |
          python -m pip install --constraint constraints.txt .
          fedort doctor
          fedort demo
      - name: Run the tests
        # With CI set, a test that needs another system, a browser or the native kernels would fail, not skip.
        run: |
          python -m pip install --constraint constraints.txt --editable '.[dev]'
          CI='' PYTHONUTF8=1 python -m pytest --numprocesses auto --dist worksteal -m 'not slow and not web' -ra
