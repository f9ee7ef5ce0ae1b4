#!/usr/bin/env bash
# Runs the native tests: as built, on every variant that this CPU has, with 3 threads and with 64;
# under ThreadSanitizer; and under AddressSanitizer and UndefinedBehaviorSanitizer. On x86, that
# last run covers all variants, with the instructions beyond AVX2 in software.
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
read -r best _ < <(build/native/native_tests --list)
echo "On 64 threads:"
build/native/native_tests --threads 64 "$best"

# A test asks for more memory than there is.
export ASAN_OPTIONS=allocator_may_return_null=1 TSAN_OPTIONS=allocator_may_return_null=1

build_native --tests --variants generic --output build/races --flags="-O1 -g1 -fsanitize=thread"
echo "Under ThreadSanitizer, on 8 threads:"
# It cannot start with the randomized addresses of recent kernels.
setarch --addr-no-randomize build/races/native_tests --threads 8 generic

sanitizers="-Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
build_native --tests "${emulate[@]}" --output build/sanitized --flags="$sanitizers"
echo "Sanitized${emulate[*]:+, and emulated beyond AVX2}:"
build/sanitized/native_tests
