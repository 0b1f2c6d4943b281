name: Set up
description: Installs Python and Rust, then builds cuca with its CPU engine
inputs:
  python:
    description: The version of Python
    default: "3.11"
  key:
    description: Keeps the build cache of one feature set apart from another's
    default: cpu
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python }}
    - uses: dtolnay/rust-toolchain@1.95.0
      with:
        components: clippy, rustfmt
    - uses: Swatinem/rust-cache@v2
      with:
        key: ${{ inputs.key }}
    - run: bash .ci/install
      shell: bash
