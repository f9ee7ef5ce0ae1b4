#!/usr/bin/env bash
# Gives a wheel its manylinux tag, and fails if that would bundle any library or if it lacks a variant.
#
# A bundled libgomp gets a name of its own, so it would run a second pool of threads beside
# PyTorch's, on the same cores. Left out, it resolves to the one that PyTorch has loaded.
set -euo pipefail

(($# == 2)) || { echo "usage: $0 WHEEL DESTINATION" >&2 && exit 2; }
auditwheel repair --exclude libgomp.so.1 --wheel-dir "$2" "$1"
for wheel in "$2"/*.whl; do
  if python3 -m zipfile --list "$wheel" | grep -E '\.libs/[^ ]'; then
    echo "error: $wheel bundles the libraries above." >&2
    exit 1
  fi
  python3 "$(dirname "$0")/check_wheel.py" "$wheel"
done
