#!/usr/bin/env bash
# Runs the native tests under AddressSanitizer and UndefinedBehaviorSanitizer.
set -euo pipefail
cd "$(dirname "$0")/.."

sanitizers="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
python3 csrc/build.py --tests --output build/sanitized --flags="$sanitizers"
# The tests oversubscribe the CPUs, where spinning only wastes time.
OMP_WAIT_POLICY=passive build/sanitized/native_tests
