name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  make:
    name: make ${{ matrix.target }} on ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04]
        target: [test-oldest, test-newest, test-sanitized, test-simulated, test-docker]
        include:
          - runner: ubuntu-24.04-arm
            target: test
    env:
      REQUIRE_ACCELERATOR: "1"
      PIP_NO_CACHE_DIR: "1" # a second copy of torch would fill the disk
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: | # the last one is python3
            3.14
            3.11
      - run: make ${{ matrix.target }} JOBS=4

  as-root:
    name: make lint test-all, with network namespaces
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: sudo env "PATH=$PATH" PIP_NO_CACHE_DIR=1 JOBS=4 .ci/run

  wheel:
    name: wheel on ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 20
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    steps:
      - uses: actions/checkout@v5
      - run: pipx run cibuildwheel --output-dir dist
        env:
          CIBW_BUILD: cp311-manylinux_* # the stable ABI, so it serves every later Python too
      - if: runner.arch == 'X64'
        run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ runner.arch }}
          path: dist/
          if-no-files-found: error
