#!/usr/bin/env bash
# Fuzzes each of our parsers with atheris, for so many seconds (60 by default).
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "$0")/environment.sh"

seconds=${1:-60}
[[ $seconds =~ ^[1-9][0-9]*$ ]] || die "usage: $0 [SECONDS]"
check_python
provide fuzz atheris -m pip install atheris
cd "$ROOT"
TMPDIR=$(mktemp -d)
export TMPDIR
trap 'rm -rf "$TMPDIR"' EXIT
for target in id_lists variables sysfs store_entries quantization_configs; do
  say "$target"
  "$VENVS/fuzz/bin/python" -m tests.fuzz.guided "$target" -max_total_time="$seconds" \
    -max_len=6000 -timeout=10 -verbosity=0 -print_final_stats=1 -artifact_prefix="$VENVS/fuzz/"
done
