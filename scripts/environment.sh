# shellcheck shell=bash
# Sourced by the other scripts: makes virtual environments on first use and keeps them current.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
VENVS=$(realpath -m "${CPU_BACKEND_VENVS:-$ROOT/.venvs}")
PYTHON=${PYTHON:-python3}

say() { printf '==> %s\n' "$*" >&2; }

die() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

check_python() {
  "$PYTHON" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15))' 2>/dev/null ||
    die "$PYTHON is missing or not Python 3.11 to 3.14, which vLLM needs. Name another in PYTHON."
}

make_venv() {
  "$1/bin/python" -m pip --version &>/dev/null || "$PYTHON" -m venv "$1" >&2 ||
    die "Cannot make a virtual environment in $1. On Debian: apt-get install python3-venv."
}

# pip writes INSTALLER after a package's files. Without it, the package would pass for installed.
forget_half_installed() {
  local entry
  for entry in "$1"/lib/python*/site-packages/{*.dist-info,\~*}; do
    [[ $entry != */\~* && -e $entry/INSTALLER ]] || rm -rf "$entry"
  done
}

# provide NAME WHAT ARGUMENTS...: runs the Python of $VENVS/NAME with the arguments, which install
# something there, unless that is already done.
provide() (
  local venv=$VENVS/$1 what=$2 wanted others
  shift 2
  cd "$ROOT" || exit
  wanted=$({ echo "$ROOT" "$venv" && cat pyproject.toml setup.py requirements/*; } | sha256sum)
  mkdir -p "$venv"
  exec 9>"$venv.lock"
  flock --nonblock 9 || { say "Waiting for another install into $venv" && flock 9; }
  if [[ -x $venv/bin/python ]] && grep -qsxF "$wanted $*" "$venv/installed"; then
    exit 0
  fi
  say "Installing $what"
  say "It goes into $venv, once. If interrupted, run this again: it resumes."
  # What else was installed from these requirements stays valid, once this has succeeded.
  others=$(grep -sF "$wanted" "$venv/installed" || true)
  rm -f "$venv/installed"
  forget_half_installed "$venv"
  make_venv "$venv"
  "$venv/bin/python" "$@" 2>&1 | tee "$venv.log" | show_progress ||
    { tail -n 25 "$venv.log" >&2 && die "pip failed; its whole output is in $venv.log."; }
  printf '%s\n' "$others" "$wanted $*" >"$venv/installed"
)

show_progress() {
  sed -nuE -e 's/^ *((Downloading|Using cached) .* \([0-9.]+ [MG]B\)).*/    \1/p' \
    -e 's/^(Collecting (vllm|torch)\b|Building wheels)([^(]*).*/    \1\3/p' \
    -e 's/^Installing collected.*/    Unpacking the packages, which is the longest step/p' >&2
}

# Runs csrc/build.py with these arguments, on the system's ninja or else on one from PyPI.
# shellcheck disable=SC2120 # Only other scripts give it any.
build_native() {
  command -v ninja >/dev/null || provide ninja ninja -m pip install ninja
  PATH=$PATH:$VENVS/ninja/bin "$PYTHON" "$ROOT/csrc/build.py" "$@"
}

# Activates an environment that holds vLLM and this checkout. Arguments go to install.py.
# shellcheck disable=SC2120 # Only other scripts give it any.
use_vllm() {
  local version
  check_python
  # First, so that a missing compiler is reported before the long install.
  say "Building the native code, where it has changed"
  build_native >&2
  version=$(sed -n 's/^vllm==//p' "$ROOT/requirements/vllm.txt")
  provide "vllm-$version" "vLLM $version, PyTorch and cpu-backend: 6 GB or more, in about 5 minutes" \
    scripts/install.py --editable "$@"
  export VIRTUAL_ENV=$VENVS/vllm-$version
  export PATH=$VIRTUAL_ENV/bin:$PATH
}

# The same, with what tests, linters and benchmarks need.
use_test_packages() {
  use_vllm --extra audio -r requirements/test.txt
}
