#!/usr/bin/env bash
# Answers a prompt and prints the speed, or serves a model. Installs all it needs on first use.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "$0")/environment.sh"

if [[ ${1:-} == -h || ${1:-} == --help ]]; then
  echo "usage: $0 [MODEL] [--prompt TEXT] [--max-tokens N] [vLLM flags]"
  echo "       $0 serve MODEL [vLLM flags]"
  exit 0
fi
[[ $* != serve ]] || die "Name a model: $0 serve HuggingFaceTB/SmolLM2-360M-Instruct"

use_vllm
if [[ ${1:-} == serve ]]; then
  exec cpu-backend "$@"
fi
exec python "$ROOT/scripts/answer.py" "$@"
