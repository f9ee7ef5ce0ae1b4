# Builds wheels and keeps them as artifacts. The settings are in pyproject.toml.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { arch: x86_64, runner: ubuntu-24.04 }
          - { arch: aarch64, runner: ubuntu-24.04-arm }
          - { arch: ppc64le, runner: ubuntu-24.04, emulated: true }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v5
      - if: matrix.emulated
        uses: docker/setup-qemu-action@v4
      - run: pipx run --spec 'cibuildwheel>=3,<4' cibuildwheel --archs ${{ matrix.arch }}
      - uses: actions/upload-artifact@v6
        with:
          name: wheel-${{ matrix.arch }}
          path: wheelhouse/*.whl
          if-no-files-found: error
