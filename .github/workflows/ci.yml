name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, compiler: g++ }
          - { os: macos-latest, compiler: clang++ }
          - { os: windows-latest, compiler: clang++ }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    env:
      CXX: ${{ matrix.compiler }}
      # On Linux, PyPI's torch brings gigabytes of CUDA.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Or the tests would pass without a kernel.
      - run: pip install -Csetup-args=-Dkernel=enabled . nox
      - run: python -m xplinear
      - run: python examples/quickstart.py
      - run: nox

  wheels:
    if: github.ref_type == 'tag'
    needs: tests
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: pip install "cibuildwheel==4.*"
      - run: cibuildwheel
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: wheelhouse/*.whl
          if-no-files-found: error
