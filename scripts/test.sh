#!/usr/bin/env bash
# Runs the tests. Installs all they need on first use.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "$0")/environment.sh"

selection=(-m "not full")
arguments=()
for argument in "$@"; do
  case $argument in
    -h | --help) echo "usage: $0 [--full] [pytest arguments]" && exit 0 ;;
    --full) selection=() ;;
    *) arguments+=("$argument") ;;
  esac
done

use_test_packages
cd "$ROOT"
export VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1
# Most of the time goes to Python on one core, so two files run at a time.
exec pytest --numprocesses 2 --dist loadfile "${selection[@]}" "${arguments[@]}"
