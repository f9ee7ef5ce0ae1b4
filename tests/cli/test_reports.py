"""`cpu-backend doctor` and `cpu-backend plan`."""

import json
import os
import subprocess
import sys
from importlib.metadata import version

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
        ({}, {"CPU_BACKEND_ISA": "Generic"}, "faster avx2"),
    ],
)
def test_doctor_names_a_problem_with_its_cure(root, files, environ, problem, monkeypatch, capsys):
    for name, value in environ.items():
        monkeypatch.setenv(name, value)
    assert main(["doctor", "--sysroot", str(write(root, files))]) == 0
    assert problem in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        ("VLLM_TARGET_DEVICE", "cpu", "skip platform plugins"),
        ("CPU_BACKEND", "0", "turns cpu-backend off"),
        ("CPU_BACKEND", "maybe", "neither on nor off"),
        ("CPU_BACKEND_SPECULATION", "maybe", "neither on nor off"),
        ("VLLM_PLUGINS", "other", "Add cpu_backend to it"),
        ("VLLM_PLUGINS", "other, cpu_backend", "with no space"),
        ("VLLM_PLUGINS", "", "Add cpu_backend to it"),
        ("VLLM_CPU_OMP_THREADS_BIND", "9", "may use CPUs 0-7"),
        ("VLLM_CPU_KVCACHE_SPACE", "500", "asks for 500.00 GiB"),
        ("CPU_BACKEND_CACHE_SIZE", "lots", "is not a size"),
        ("VLLM_WORKER_MULTIPROC_METHOD", "Spawn", "neither fork nor spawn"),
        ("VLLM_USE_RUST_FRONTEND", "1", "Rust frontend"),
    ],
)
def test_what_stops_a_server_fails_doctor(root, name, value, problem, monkeypatch, capsys):
    monkeypatch.setenv(name, value)
    assert main(["doctor", "--json", "--sysroot", str(root)]) == 1
    found = json.loads(capsys.readouterr().out)
    (only,) = found["problems"]
    assert problem in only and name in only and not found["starts"]
    main(["plan", "--json", "--sysroot", str(root)])
    assert problem in "".join(capsys.readouterr())


def problems(command, capsys):
    status = main([command, "--json"])
    return status, " ".join(json.loads(capsys.readouterr().out)["problems"])


@pytest.mark.parametrize(("command", "status"), [("doctor", 1), ("plan", 0)])
def test_a_vllm_that_we_refuse_is_found(command, status, tmp_path, monkeypatch, capsys):
    write(tmp_path, {"vllm-0.35.0.dist-info/METADATA": "Name: vllm\nVersion: 0.35.0"})
    monkeypatch.syspath_prepend(tmp_path)
    found = problems(command, capsys)
    assert found[0] == status and "vLLM 0.35.0 is installed" in found[1]


@pytest.mark.parametrize("command", ["doctor", "plan"])
def test_a_store_beneath_a_file_is_found(command, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CPU_BACKEND_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert "store" not in problems(command, capsys)[1] and not any(tmp_path.iterdir())
    (tmp_path / "file").touch()
    status, found = problems(command, capsys)
    assert status == 0 and f"Not a directory: '{tmp_path}/file'" in found


@pytest.mark.parametrize(("free", "is_short"), [(64_000_000, False), (8_000_000, True)])
def test_two_ranks_need_little_shared_memory(free, is_short, monkeypatch, capsys):
    monkeypatch.setattr("cpu_backend.host.queues.bytes_free", lambda: free)
    status, found = problems("doctor", capsys)
    assert status == 0 and ("2 need 10.2 MiB" in found) == is_short == ("/dev/shm" in found)


@pytest.mark.full
def test_doctor_and_plan_read_the_servers_file(worded_model, tmp_path):
    file = tmp_path / "server.yaml"
    file.write_text(f"model: {worded_model}\nport: 9000\napi_key: k\ntensor-par: 2\n")
    assert len(json.loads(run("plan", "--json", "--config", file).stdout)["ranks"]) == 2
    assert run("doctor", f"--config={file}").returncode == 0
    for flag, cause in [
        ("--kv-cache-memory-bytes=900G", "Lower it"),
        ("--enable-auto-tool-choice", "--tool-call-parser"),
    ]:
        done = run("doctor", "--json", "--config", file, flag)
        assert done.returncode == 1 and cause in json.loads(done.stdout)["problems"][0]


def test_version():
    assert run("--version").stdout == f"cpu-backend {version('cpu-backend')}\n"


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
