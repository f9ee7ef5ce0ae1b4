#!/usr/bin/env bash
# Starts one server under numactl, with the planned CPUs, memory nodes and environment.
# usage: serve_numactl.sh [--dry-run] MODEL [vLLM flags]
set -euo pipefail
scripts=$(dirname "$(realpath "$0")")

if command -v cpu-backend >/dev/null; then
  exec cpu-backend serve --numactl "$@"
fi
# Planning needs only the standard library, and PyYAML if --config names a file. So a look at the
# plan does not start the long install.
if (($# == 0)) || [[ " $* " =~ \ (--dry-run|--help|-h)\  ]]; then
  PYTHONPATH=$scripts/.. exec "${PYTHON:-python3}" -m cpu_backend.cli serve --numactl "$@"
fi
exec "$scripts/run.sh" serve --numactl "$@"
