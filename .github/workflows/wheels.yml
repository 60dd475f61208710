name: wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  wheels:
    strategy:
      matrix:
        include:
          - { cpu: x86_64, runner: ubuntu-24.04 }
          - { cpu: aarch64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component rust-src
      - run: scripts/wheels ${{ matrix.cpu }}
      - name: Run MoE from the wheel, on the emulator
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --no-index --find-links target/wheels warpwire
          "$RUNNER_TEMP/venv/bin/warpwire" moe --input examples/data/granite-layer12.safetensors --experts 32 --iters 1
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.cpu }}
          path: target/wheels/*.whl
          if-no-files-found: error
