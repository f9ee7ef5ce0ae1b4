#!/usr/bin/env bash
# Runs the native tests: as built, on every variant that this CPU has, and then under
# AddressSanitizer and UndefinedBehaviorSanitizer. On x86, that second run covers all variants,
# with the instructions beyond AVX2 in software.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "$0")/environment.sh"
cd "$ROOT"

# The tests oversubscribe the CPUs, where spinning only wastes time.
export OMP_WAIT_POLICY=passive

emulate=()
if [[ $(uname -m) == x86_64 ]]; then
  emulate=(--emulate)
  if [[ ! -d /usr/include/simde ]]; then
    if ! command -v apt-get >/dev/null; then
      echo "This needs SIMDe's headers in /usr/include/simde, and apt-get is not here." >&2
      exit 1
    fi
    apt=(env DEBIAN_FRONTEND=noninteractive apt-get -q)
    ((EUID == 0)) || apt=(sudo "${apt[@]}")
    "${apt[@]}" update
    "${apt[@]}" install -y --no-install-recommends libsimde-dev
  fi
fi

build_native --tests --output build/native
echo "On this CPU:"
build/native/native_tests

sanitizers="-Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
build_native --tests "${emulate[@]}" --output build/sanitized --flags="$sanitizers"
echo "Sanitized${emulate[*]:+, and emulated beyond AVX2}:"
build/sanitized/native_tests
