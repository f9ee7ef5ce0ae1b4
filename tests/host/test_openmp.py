"""The environment of a plan."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.host.machines import machine, plan


def numexpr_threads(env):
    code = "import numexpr; print(numexpr.get_num_threads())"
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    return done.stdout.strip(), done.stderr


def test_numexpr_imports_with_more_than_64_threads():
    env = plan(machine(cores=96)).ranks[0].env
    assert numexpr_threads(env) == ("95", "")
    assert "NUMEXPR_MAX_THREADS" in numexpr_threads({"OMP_NUM_THREADS": "95"})[1]


def test_numexpr_imports_with_a_users_count_above_the_plan():
    assert numexpr_threads(plan(machine(), OMP_NUM_THREADS="80").ranks[0].env) == ("80", "")


def test_the_users_values_win():
    own = {"MKL_NUM_THREADS": "1", "NUMEXPR_MAX_THREADS": "4", "KMP_BLOCKTIME": "20"}
    env = plan(machine(), LD_PRELOAD="/lib/libiomp5.so", **own).ranks[0].env
    assert env == {"OMP_NUM_THREADS": "8", "OPENBLAS_NUM_THREADS": "8", **own}


def test_kmp_settings_come_only_with_intels_runtime_and_yield_to_a_wait_policy():
    def has_blocktime(**environ):
        return "KMP_BLOCKTIME" in plan(machine(), **environ).ranks[0].env

    assert has_blocktime(LD_PRELOAD="libtcmalloc.so:/lib/libiomp5.so")
    assert not has_blocktime(LD_PRELOAD="libtcmalloc.so")
    assert not has_blocktime(LD_PRELOAD="/lib/libiomp5.so", OMP_WAIT_POLICY="passive")


@pytest.mark.parametrize(
    ("environ", "pin"),
    [
        ({"OMP_PLACES": "threads"}, False),
        ({"OMP_PLACES": "{0:x}"}, True),
        ({"OMP_PROC_BIND": "true"}, True),
    ],
)
def test_openmp_says_what_it_understood_even_from_a_path_with_a_space(tmp_path, environ, pin):
    runtime = next(Path(find_spec("torch").origin).with_name("lib").glob("libgomp*"))
    (tmp_path / "my env").mkdir()
    code = (
        "import ctypes, os, sys; ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)\n"
        "from cpu_backend.host import openmp\n"
        "print(openmp.settle().pin, len(os.sched_getaffinity(0)))"
    )
    command = [sys.executable, "-c", code, shutil.copy(runtime, tmp_path / "my env")]
    printed = subprocess.check_output(command, env=os.environ | environ, text=True)
    assert printed.split() == [str(pin), str(len(os.sched_getaffinity(0)))]
