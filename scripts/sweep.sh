#!/usr/bin/env bash
# Compares a small model of each architecture with transformers. See --help.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "$0")/environment.sh"

use_test_packages
cd "$ROOT"
export VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1
exec python -m tests.sweep "$@"
