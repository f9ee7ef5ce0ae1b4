#!/usr/bin/env bash
# Starts one replica on each NUMA node under numactl, on consecutive ports from --port (8000).
# usage: serve_per_node.sh [--dry-run] MODEL [vLLM flags]
set -euo pipefail
exec "$(dirname "$(realpath "$0")")/serve_numactl.sh" --per-node "$@"
