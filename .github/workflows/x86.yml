name: x86-64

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
  everything:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Make room for an environment of 10 GB
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - run: .ci/run
        env:
          PIP_NO_CACHE_DIR: "1"
