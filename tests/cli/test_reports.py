"""`cpu-backend doctor` and `cpu-backend plan`."""

import json
import os
import subprocess
import sys

import pytest

from cpu_backend.cli.main import main
from tests.host.machines import CPU, GIB, cgroup2, cpu_files, node_files, write

AVX2 = {"proc/cpuinfo": "flags : avx2 fma f16c"}


@pytest.fixture
def root(tmp_path):
    return write(tmp_path, cpu_files(8), node_files(0, "0-3", 16), node_files(1, "4-7", 32), AVX2)


def run(*arguments, python=(), **environ):
    command = [sys.executable, *python, "-m", "cpu_backend.cli", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environ, capture_output=True, text=True)


def test_doctor_json(root):
    write(root, cgroup2(cpu_max="750000 100000", memory_max=8 * GIB, cpuset_cpus="1-7"))
    found = json.loads(run("doctor", "--sysroot", root, "--json").stdout)
    expected = {
        "arch": "x86",
        "isa": "avx2",
        "cpus": list(range(8)),
        "allowed_cpus": list(range(1, 8)),
        "cores": [[cpu] for cpu in range(8)],
        "cpu_quota": 7.5,
        "memory_limit_bytes": 8 * GIB,
        "problems": [],
    }
    assert {key: found[key] for key in expected} == expected
    assert found["nodes"]["1"]["memory_bytes"] == 32 * GIB


def test_plan_json(root):
    found = json.loads(run("plan", "--sysroot", root, "--ranks", 2, "--json").stdout)
    assert [(r["cpus"], r["memory_nodes"], r["memory_bytes"]) for r in found["ranks"]] == [
        ([0, 1, 2, 3], [0], 16 * GIB),
        ([4, 5, 6, 7], [1], 32 * GIB),
    ]
    assert found["ranks"][0]["env"]["OMP_NUM_THREADS"] == "4"
    assert found["reserved_cpus"] == []


def test_the_map_shows_ranks_and_barred_reserved_and_slow_cores(root):
    speeds = {f"{CPU}/cpu{cpu}/cpu_capacity": 300 if cpu == 7 else 1024 for cpu in range(8)}
    write(root, cgroup2(cpuset_cpus="1-7"), speeds)
    text = run("plan", "--sysroot", root, "--ranks", 2, VLLM_CPU_NUM_OF_RESERVED_CPU="1").stdout
    assert "Node 0: CPUs 0-3; 16.00 GiB of 16.00 GiB available\n  [-] [0] [0] [0]\n" in text
    assert "  [1] [1] [1] (S)\n" in text
    assert "Rank 1: 3 thread(s) on CPUs 4-6" in text


@pytest.mark.parametrize(
    ("files", "environ", "problem"),
    [
        ({"proc/cpuinfo": "flags : sse2"}, {}, "-cpu host"),
        (cgroup2(memory_max=GIB), {}, "Only 1.00 GiB"),
        (cgroup2(cpuset_mems="1"), {}, "CPUs 0-3 have no memory"),
        ({}, {"OMP_NUM_THREADS": "1"}, "Unset it to compute on 8"),
        ({}, {"OMP_WAIT_POLICY": "ACTIVE"}, "while the server is idle"),
        ({}, {"VLLM_TARGET_DEVICE": "cpu"}, "skip platform plugins"),
        ({}, {"CPU_BACKEND": "0"}, "turns cpu-backend off"),
        ({}, {"CPU_BACKEND_ISA": "Generic"}, "faster avx2"),
        ({}, {"VLLM_CPU_OMP_THREADS_BIND": "9"}, "may use CPUs 0-7"),
    ],
)
def test_doctor_names_a_problem_with_its_cure(root, files, environ, problem, monkeypatch, capsys):
    for name, value in environ.items():
        monkeypatch.setenv(name, value)
    assert main(["doctor", "--sysroot", str(write(root, files))]) == 0
    assert problem in " ".join(capsys.readouterr().out.split())


def test_doctor_finds_a_missing_preloaded_library(monkeypatch, capsys):
    monkeypatch.setenv("LD_PRELOAD", "libm.so.6:/no/such/libiomp5.so")
    main(["doctor", "--json"])
    [problem] = [p for p in json.loads(capsys.readouterr().out)["problems"] if "LD_PRELOAD" in p]
    assert "/no/such/libiomp5.so" in problem


@pytest.mark.parametrize(
    ("arguments", "environ", "cause"),
    [
        (["plan"], {"VLLM_CPU_OMP_THREADS_BIND": "0-99999999999"}, "0-99999999999"),
        (["plan"], {"VLLM_CPU_KVCACHE_SPACE": "lots"}, "not a size"),
        (["plan", "--ranks", "0"], {}, "1 or more"),
        (["plan", "--ranks", "99999999999"], {}, "a CPU each"),
        (["doctor", "--sysroot", "/no/such/directory"], {}, "describes no CPU"),
        (["doctor"], {"CPU_BACKEND_ISA": "sse9"}, "not a kernel variant"),
    ],
)
def test_a_refusal_is_one_line_on_standard_error(arguments, environ, cause):
    done = run(*arguments, "--json", **environ)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert cause in done.stderr


@pytest.mark.parametrize("command", ["doctor", "plan"])
def test_answers_import_nothing_slow(command):
    done = run(command, python=["-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "cpu_backend.host.placement" in imported
    assert not imported & {"torch", "vllm", "numpy"}
