name: ARM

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
  native:
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - name: The variants that the runner has, on its own CPU
        run: scripts/native_test.sh
      - name: Every variant, and dispatch on older CPUs
        run: scripts/cross_test.sh aarch64

  python:
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: sudo apt-get update && sudo apt-get install -y numactl
      - run: scripts/test.sh --full
        env:
          PIP_NO_CACHE_DIR: "1"
