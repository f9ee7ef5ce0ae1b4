#!/usr/bin/env bash
# Runs every linter, and fails if any did.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "$0")/environment.sh"

(($# == 0)) || die "$0 takes no arguments."
use_test_packages # mypy reads PyTorch's types from there.
provide lint "the linters" -m pip install -r requirements/lint.txt
cd "$ROOT"

failed=()
check() {
  say "$1"
  "$VENVS/lint/bin/$1" "${@:2}" || failed+=("$1")
}

mapfile -t native < <(find csrc -name '*.cpp' -o -name '*.h')
check ruff check .
check ruff format --check .
check mypy --python-executable "$VIRTUAL_ENV/bin/python"
check lint-imports --no-logo
check clang-format --dry-run --Werror "${native[@]}"
check shellcheck --external-sources .ci/run scripts/*.sh
((${#failed[@]} == 0)) || die "Failed: ${failed[*]}"
