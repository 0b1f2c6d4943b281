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

defaults:
  run:
    shell: bash

env:
  CARGO_TARGET_DIR: ${{ github.workspace }}/target

jobs:
  cpu:
    name: Lint and CPU tests (${{ matrix.os }}, Python ${{ matrix.python }})
    runs-on: ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.10" }
          - { os: macos-latest, python: "3.13" }
          - { os: windows-latest, python: "3.12" }
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/setup
        with:
          python: ${{ matrix.python }}
      - run: bash .ci/lint-python
      - run: bash .ci/lint-rust
      - run: bash .ci/test-rust
      - run: bash .ci/test-python

  # Real cards. The repository variable GPU_RUNNERS lists the backends that have a self-hosted runner
  # with that label, as JSON: ["cuda", "vulkan"]. Code from a fork never runs on them.
  verified:
    name: ${{ matrix.backend }} (verified)
    if: vars.GPU_RUNNERS != '' && !github.event.pull_request.head.repo.fork
    runs-on: [self-hosted, "${{ matrix.backend }}"]
    strategy:
      fail-fast: false
      matrix:
        backend: ${{ fromJSON(vars.GPU_RUNNERS || '["cuda"]') }}
    env:
      BACKEND: ${{ matrix.backend }}
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/setup
        with:
          key: ${{ matrix.backend }}
      - run: bash .ci/install-backend "$BACKEND"
      - run: bash .ci/test-gpu "$BACKEND"
      - run: bash .ci/record "$BACKEND" > "$BACKEND.json"
      - uses: actions/upload-artifact@v4
        with:
          name: verify-${{ matrix.backend }}
          path: ${{ matrix.backend }}.json
      - run: bash .ci/test-live "$BACKEND"

  software:
    name: vulkan (software)
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
      - uses: ./.github/actions/setup
        with:
          key: software
      - run: bash .ci/install-tools
      - run: bash .ci/lint-workflows
      - run: bash .ci/install-backend vulkan
      - run: bash .ci/test-gpu vulkan:software
      - run: bash .ci/test-rust vulkan

  # A macOS runner has a virtual GPU. conda's Python is stamped with an old SDK, which Metal goes by.
  metal:
    name: metal with ${{ matrix.python }} Python (virtual GPU)
    runs-on: macos-15
    strategy:
      fail-fast: false
      matrix:
        python: [python.org, conda-forge]
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/setup
        with:
          key: metal
      - if: matrix.python == 'conda-forge'
        uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: cuca
          create-args: python=3.12
      - if: matrix.python == 'conda-forge'
        run: micromamba run -n cuca bash .ci/install
      - run: bash .ci/install-backend metal
      - run: bash .ci/test-tiny-model metal

  compile-checked:
    name: ${{ matrix.backend }} on ${{ matrix.os }} (compile-checked)
    runs-on: ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { backend: cuda, os: ubuntu-latest }
          - { backend: cuda, os: windows-latest }
          - { backend: vulkan, os: windows-latest }
          - { backend: metal, os: macos-latest }
          - { backend: rocm, os: ubuntu-latest }
    env:
      BACKEND: ${{ matrix.backend }}
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/setup
        with:
          key: ${{ matrix.backend }}
      - run: bash .ci/install-backend "$BACKEND"
      - run: bash .ci/test-backends
      - run: bash .ci/lint-rust "$BACKEND"
      - run: bash .ci/test-rust "$BACKEND"
