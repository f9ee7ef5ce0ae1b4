#!/usr/bin/env bash
# Runs a benchmark: speed, unless another is named. See --help.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "$0")/environment.sh"

use_test_packages
export VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1 PYTHONPATH=$ROOT${PYTHONPATH:+:$PYTHONPATH}
exec python -m benchmarks "$@"
