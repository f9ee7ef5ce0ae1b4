#!/usr/bin/env bash
# Builds the native code for an architecture and tests it under qemu. On Debian or Ubuntu it
# installs the cross compiler and qemu-user if they are missing.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "$0")/environment.sh"
cd "$ROOT"
ulimit -c 0 # qemu would leave its core files in the checkout.

# qemu's CPU models, oldest first, each with the variants that it must find usable, best first.
# A variant is tested on the first model that has it, where any newer instruction would trap.
arch=${1:-}
triple=$arch-linux-gnu
case $#:$arch in
  1:aarch64)
    models=(
      "cortex-a53 neon generic"
      "a64fx neon generic" # Armv8.2, yet no dot product.
      "neoverse-n1 dotprod neon generic"
      "max i8mm dotprod neon generic"
    )
    ;;
  1:ppc64le)
    triple=powerpc64le-linux-gnu
    models=("power8 vsx generic" "power9 vsx3 vsx generic" "power10 mma vsx3 vsx generic")
    ;;
  1:s390x) models=("qemu generic") ;;
  1:riscv64) models=("rv64 generic") ;;
  1:x86_64)
    models=(
      "Nehalem generic"
      "IvyBridge generic"      # AVX and F16C, but neither AVX2 nor FMA.
      "Haswell,-xsave generic" # The system does not save the wide registers.
      "Haswell,-fma generic"
      "Haswell avx2 generic"
    )
    ;;
  *) die "usage: $0 aarch64|ppc64le|s390x|riscv64|x86_64" ;;
esac
output=build/cross/$arch

install_tools() {
  local missing=() compiler=g++-${triple/_/-} apt=(env DEBIAN_FRONTEND=noninteractive apt-get -q)
  [[ $(uname -m) != "$arch" ]] || compiler=g++
  command -v "$triple-g++" >/dev/null || missing+=("$compiler")
  command -v "qemu-$arch" >/dev/null || missing+=(qemu-user)
  ((${#missing[@]})) || return 0
  command -v apt-get >/dev/null ||
    die "This needs $triple-g++ and qemu-$arch, and there is no apt-get to install them."
  say "Installing ${missing[*]}"
  ((EUID == 0)) || apt=(sudo "${apt[@]}")
  "${apt[@]}" update
  "${apt[@]}" install -y --no-install-recommends "${missing[@]}"
}

# emulate MODEL ARGUMENTS...: runs the native tests. They oversubscribe, so spinning is waste.
emulate() {
  OMP_WAIT_POLICY=passive timeout 900 \
    "qemu-$arch" -L "/usr/$triple" -cpu "$1" "$output/native_tests" "${@:2}" 2>&1 |
    sed "/TCG doesn't support requested feature/d"
}

check_dispatch() {
  local model=$1 wanted=$2 found library variant answer
  found=$(emulate "$model" --list) || true
  [[ $found == "$wanted" ]] || die "On $model, dispatch offers '$found' and not '$wanted'."
  for library in "$output"/libcpu_backend_*.so; do
    variant=$(basename "${library##*_backend_}" .so)
    [[ " $wanted " != *" $variant "* ]] || continue
    answer=$(emulate "$model" "$variant") || true
    [[ $answer == *"not usable"* ]] || die "On $model, $variant is not refused: $answer"
  done
  say "$model: $found"
}

install_tools
say "Building for $arch"
CXX=$triple-g++ build_native --tests --output "$output"
for row in "${models[@]}"; do check_dispatch "${row%% *}" "${row#* }"; done

declare -A running
for row in "${models[@]}"; do
  for variant in ${row#* }; do
    [[ ! -v running[$variant] ]] || continue
    say "Testing $variant on ${row%% *}"
    emulate "${row%% *}" "$variant" &
    running[$variant]=$!
  done
done
failed=()
"$PYTHON" scripts/check_loops.py "$triple" "$output" || failed+=("the inner loops")
for variant in "${!running[@]}"; do wait "${running[$variant]}" || failed+=("$variant"); done
((${#failed[@]} == 0)) || die "Failed on $arch: ${failed[*]}"
