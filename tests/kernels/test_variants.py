"""Building, choosing and checking the kernel variants."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cpu_backend.cli import doctor
from cpu_backend.errors import Refusal
from cpu_backend.host import installed, isa
from cpu_backend.host.detect import read_machine
from cpu_backend.kernels import library

SOURCE = Path(__file__).parents[2] / "csrc"
USABLE = library.usable_variants()
needs_tuned = pytest.mark.skipif(len(USABLE) < 2, reason="this CPU runs only the generic kernels")

# The generic kernels, but for one that computes nothing: the first of a name is the one kept.
FAULTY_VARIANT = """
#include <dlfcn.h>
#include "runtime/op.h"
static const cb::Register idle({KERNEL, 1, 0, [](cb::Op&) {}, [](const cb::Op&, cb::Team&) {}});
static void* const rest = dlopen(REST, RTLD_NOW);
"""

# Stands in for a compiler that makes empty files, and fails as COMPLAINT says on some flags.
OLD_COMPILER = """#!/bin/sh
case "$*" in
  *-dumpmachine*) echo x86_64-linux-gnu; exit ;;
  *$REJECTED*) echo "$COMPLAINT" >&2; exit 1 ;;
esac
while [ $# -gt 1 ]; do [ "$1" != -o ] || : >"$2"; shift; done
"""


@pytest.fixture(autouse=True)
def unforced(monkeypatch):
    monkeypatch.delenv("CPU_BACKEND_ISA", raising=False)
    library.variant.cache_clear()
    yield
    library.variant.cache_clear()


@pytest.fixture
def copy(tmp_path):
    """The installed libraries, where a test may damage them."""
    for file in installed.DIRECTORY.glob("*.so"):
        shutil.copy(file, tmp_path)
    return tmp_path


def spoil(directory, kernel):
    rest = shutil.copy(directory / "libcpu_backend_generic.so", directory / "rest.so")
    command = ["g++", "-std=c++17", "-shared", "-fPIC", f"-I{SOURCE}", "-xc++", "-", "-xnone"]
    command += [f'-DKERNEL="{kernel}"', f'-DREST="{rest}"', directory / installed.RUNTIME, "-ldl"]
    target = directory / f"libcpu_backend_{USABLE[0]}.so"
    subprocess.run([*command, "-o", target], input=FAULTY_VARIANT, text=True, check=True)


def run_doctor(directory, **environ):
    """In a process of its own, since a process can hold only one runtime."""
    script = (
        "import pathlib, sys; from cpu_backend.cli import findings, main;"
        "findings.DIRECTORY = pathlib.Path(sys.argv[1]); sys.exit(main.main(['doctor', '--json']))"
    )
    command = [sys.executable, "-c", script, directory]
    return subprocess.run(command, env=os.environ | environ, capture_output=True, text=True)


def build_with_old_compiler(directory, rejected, complaint, *options):
    compiler = directory / "old-g++"
    compiler.write_text(OLD_COMPILER)
    compiler.chmod(0o755)
    command = [sys.executable, SOURCE / "build.py", "--output", directory, *options]
    environ = os.environ | {"CXX": str(compiler), "REJECTED": rejected, "COMPLAINT": complaint}
    return subprocess.run(
        [*command, "--objects", directory / "objects"], env=environ, capture_output=True, text=True
    )


def test_the_tables_of_variants_agree():
    names = [variant.name for variant in isa.VARIANTS]
    assert sorted(runpy.run_path(str(SOURCE / "build.py"))["VARIANTS"]) == sorted(names)
    assert [name for name in names if name in USABLE] == USABLE


def test_the_runtime_finds_what_linux_lists():
    machine = read_machine()
    built = installed.read_installed(installed.DIRECTORY, machine).built
    listed = {each.name for each in isa.VARIANTS if each.runs_on(machine) and each.name in built}
    # Linux may list AMX and still refuse it.
    assert listed - {"amx"} <= set(USABLE) <= listed
    assert library.variant() == USABLE[0]


@pytest.mark.parametrize("name", ["sse9", *(v.name for v in isa.VARIANTS if v.name not in USABLE)])
def test_a_variant_that_cannot_run_here_is_refused(name, monkeypatch):
    monkeypatch.setenv("CPU_BACKEND_ISA", name)
    with pytest.raises(Refusal, match=f"CPU_BACKEND_ISA={name} .* {', '.join(USABLE)}, or unset"):
        library.variant()


def test_doctor_lists_the_variants(capsys):
    doctor.main([])
    assert f"usable      {', '.join(USABLE)}\n" in capsys.readouterr().out


@needs_tuned
@pytest.mark.parametrize(
    ("kernel", "named"), [("matmul", "product"), ("attention", "attention"), ("silu", "silu")]
)
def test_the_self_check_finds_a_wrong_kernel(copy, kernel, named):
    spoil(copy, kernel)
    found = json.loads(run_doctor(copy).stdout)
    assert named in found["variants"]["faulty"][USABLE[0]]
    assert found["variants"]["usable"] == USABLE[1:]
    assert found["isa"] == USABLE[1]


@needs_tuned
def test_a_wrong_variant_is_stepped_down_from_with_a_warning(copy):
    spoil(copy, "matmul")
    script = (
        "import sys, pathlib, torch; from cpu_backend.kernels import library, linear;"
        "library.PATH = pathlib.Path(sys.argv[1]); ones = torch.ones(1, 5);"
        "print(library.variant(), linear.linear(ones, linear.pack(ones)).item())"
    )
    command = [sys.executable, "-c", script, copy / installed.RUNTIME]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.split() == [USABLE[1], "5.0"]
    assert f"The {USABLE[0]} kernels failed their self-check" in result.stderr


@needs_tuned
def test_doctor_explains_a_dropped_variant(copy):
    best = isa.select_variant(read_machine(), None).name
    (copy / f"libcpu_backend_{best}.so").unlink(missing_ok=True)
    (copy / f"libcpu_backend_{best}.dropped").write_text("no such option")
    found = json.loads(run_doctor(copy).stdout)
    assert found["variants"]["dropped"] == {best: "no such option"}
    assert found["isa"] == next(name for name in USABLE if name != best)
    assert any(f"{best} variant could not be compiled" in text for text in found["problems"])
    forced = run_doctor(copy, CPU_BACKEND_ISA=best)
    assert forced.returncode != 0
    assert "could not be compiled (no such option). Choose" in forced.stderr


def test_doctor_notices_missing_libraries(tmp_path):
    done = run_doctor(tmp_path)
    assert done.returncode == 1 and "libraries are missing" in done.stdout


def test_the_build_drops_only_what_the_compiler_lacks(tmp_path):
    (tmp_path / "libcpu_backend_amx.so").touch()
    result = build_with_old_compiler(tmp_path, "-mamx-tile", "g++: error: no such option")
    assert result.returncode == 0
    assert "libcpu_backend_amx.so is left out" in result.stderr
    found = installed.read_installed(tmp_path, read_machine())
    assert found.dropped == {"amx": "no such option"}
    assert found.built == ("avx512_bf16", "avx512_vnni", "avx512", "avx_vnni", "avx2", "generic")
    build_with_old_compiler(tmp_path, "nothing-at-all", "")
    assert not installed.read_installed(tmp_path, read_machine()).dropped


@pytest.mark.parametrize(
    ("rejected", "complaint", "options"),
    [
        ("simd/generic.h", "error: no such type", ()),
        ("-mamx-tile", "g++: fatal error: Killed signal terminated program cc1plus", ()),
        ("-mamx-tile", "g++: error: no such option", ("--variants", "amx")),
        ("-mamx-tile", "g++: error: no such option", ("--tests",)),
    ],
)
def test_other_failures_end_the_build(tmp_path, rejected, complaint, options):
    result = build_with_old_compiler(tmp_path, rejected, complaint, *options)
    assert result.returncode != 0
    assert complaint in result.stderr
