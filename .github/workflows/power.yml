# GitHub hosts no POWER runners. IBM lends them on request (https://github.com/IBM/actionspz).
# Set the repository variable POWER_RUNNER to the label of one, such as ubuntu-24.04-ppc64le.
# Until then these jobs are skipped, and the x86-64 workflow tests POWER under emulation.
name: POWER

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
    if: vars.POWER_RUNNER != ''
    runs-on: ${{ vars.POWER_RUNNER }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - name: Every variant, and dispatch on older CPUs
        run: scripts/cross_test.sh ppc64le
      - name: The variants that the runner has, on its own CPU
        run: scripts/native_test.sh

  python:
    if: vars.POWER_RUNNER != ''
    runs-on: ${{ vars.POWER_RUNNER }}
    timeout-minutes: 120
    env:
      # PyPI has no torch for POWER. It comes from IBM's index: https://github.com/ppc64le/pyeco
      PIP_EXTRA_INDEX_URL: https://wheels.developerfirst.ibm.com/ppc64le/linux
      PIP_PREFER_BINARY: "1"
    steps:
      - uses: actions/checkout@v5
      - run: sudo apt-get update && sudo apt-get install -y g++ numactl python3-dev python3-venv
      - run: scripts/test.sh
