"""The launchers. A script that reports its surroundings stands where the server would."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from cpu_backend.cli import server_flags
from cpu_backend.cli.main import main
from tests.host.machines import GIB, cgroup2, cpu_files, node_files, write

SCRIPTS = Path(__file__).parents[2] / "scripts"
REPORTER = """
import json, os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])
report = {"argv": sys.argv[1:], "cpus": sorted(os.sched_getaffinity(0))}
os.write(1, json.dumps(report | {"env": os.getenv("OMP_NUM_THREADS")}).encode() + b"\\n")
if "fail" in sys.argv:
    sys.exit(3)
os.write(1, signal.sigwait([signal.SIGTERM, signal.SIGINT]).name.encode() + b"\\n")
"""
SUPERVISOR = """
import signal, sys
from cpu_backend.cli.launch import Command, supervise
signal.signal(signal.SIGINT, signal.default_int_handler)
cpus = frozenset([int(sys.argv[2])])
commands = [Command((sys.executable, "-c", sys.argv[1], name), {}, cpus) for name in sys.argv[3:]]
sys.exit(supervise(commands))
"""


@pytest.fixture
def root(tmp_path):
    return str(write(tmp_path, cpu_files(8), node_files(0, "0-3", 16), node_files(1, "4-7", 32)))


def dry_run(capsys, *arguments):
    assert main(["serve", "--dry-run", *arguments]) == 0
    return capsys.readouterr().out.splitlines()


def test_flags_reach_vllm_untouched(root, capsys):
    flags = ["--hf-overrides", '{"a": 1}', "-tp", "2", "--per-request", "--dtype=half"]
    [line] = dry_run(capsys, "my model", *flags, "--sysroot", root)
    assert line.startswith("OMP_NUM_THREADS=4 ")
    assert line.endswith(
        """vllm serve 'my model' --hf-overrides '{"a": 1}' -tp 2 --per-request --dtype=half"""
    )


def test_abbreviations_mean_what_they_do_to_vllm(root, capsys):
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    known = make_arg_parser(FlexibleArgumentParser())._option_string_actions
    for flag, (short, _) in server_flags.SPELLINGS.items():
        assert short is None or known[short] is known[flag]
        for word in (flag[:end] for end in range(3, len(flag) + 1)):
            meant = [word] if word in known else [each for each in known if each.startswith(word)]
            assert server_flags.spells(word, flag) == (meant == [flag]), word
    assert dry_run(capsys, "m", "--tensor-par=2", "--sysroot", root)[0].startswith(
        "OMP_NUM_THREADS=4 "
    )


def test_a_server_that_would_not_load_the_plugin_is_not_started(monkeypatch, capsys):
    monkeypatch.setenv("VLLM_PLUGINS", "other")
    assert main(["serve", "--dry-run", "m"]) == 1
    assert "Add cpu_backend to it" in capsys.readouterr().err


def test_ranks_and_port_may_come_from_a_config_file(root, capsys, tmp_path):
    (config := tmp_path / "c.yaml").write_text("tensor_parallel_size: 4\nport: 9000\nhost: x\n")
    flags = ["m", "--config", str(config), "--sysroot", root]
    assert dry_run(capsys, *flags)[0].startswith("OMP_NUM_THREADS=2 ")
    assert dry_run(capsys, *flags, "--tensor-parallel", "2")[0].startswith("OMP_NUM_THREADS=4 ")
    assert dry_run(capsys, "--per-node", *flags)[1].endswith("--port 9001")
    config.write_text("[")
    assert main(["serve", "--dry-run", *flags]) == 1
    assert "c.yaml cannot be read" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_file_as_windows_saves_it(root, capsys, tmp_path, encoding):
    (config := tmp_path / "c.yaml").write_bytes("tensor_parallel_size: 4\r\n".encode(encoding))
    flags = ["m", f"--config={config}", "--sysroot", root]
    assert dry_run(capsys, *flags)[0].startswith("OMP_NUM_THREADS=2 ")
    assert main(["serve", "--dry-run", *flags, "--config", str(config)]) == 1
    assert "--config is given 2 times" in capsys.readouterr().err


def test_the_logged_command_shows_no_key(capsys, monkeypatch):
    started = []
    monkeypatch.setattr("cpu_backend.cli.serve.become", started.append)
    monkeypatch.setattr("cpu_backend.cli.serve.supervise", lambda commands: 0)
    flags = ["--api_key", "secret1", "secret2", "--hf-token=secret3", "--seed", "7"]
    main(["serve", "m", *flags])
    logged = capsys.readouterr().err
    assert "secret" not in logged and "--seed 7" in logged
    assert list(started[0].argv[3:]) == flags


def test_an_automatic_thread_count_reaches_openmp_as_a_number(root, capsys, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "auto")
    assert dry_run(capsys, "m", "--sysroot", root)[0].startswith("OMP_NUM_THREADS=8 ")


def test_one_server_under_numactl(root, capsys, monkeypatch):
    monkeypatch.setenv("CPU_VISIBLE_MEMORY_NODES", "1")
    [line] = dry_run(capsys, "--numactl", "model", "--sysroot", root)
    assert " numactl --physcpubind=4-7 --membind=1 " in line


def test_replicas_count_up_from_a_given_seed(root, capsys):
    first, second = dry_run(capsys, "--per-node", "m", "--seed=0", "--sysroot", root)
    assert first.endswith("serve m --seed 0 --port 8000")
    assert second.endswith("serve m --seed 1 --port 8001")


def test_replicas_get_a_node_a_port_and_a_part_of_the_limit(root, capsys):
    write(Path(root), cgroup2(memory_max=20 * GIB))
    first, second = dry_run(capsys, "--per-node", "m", "--port=9000", "--sysroot", root)
    assert "MEMORY=10240MiB numactl --physcpubind=0-3 --membind=0 " in first
    assert "MEMORY=10240MiB numactl --physcpubind=4-7 --membind=1 " in second
    assert first.endswith("serve m --port 9000")
    assert second.endswith("serve m --port 9001")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--tensor_parallel_size=3", "-dp", "3"], "9 ranks"),
        (["-tp", "two"], "whole number"),
        (["--per-node", "--uds", "server.sock"], "--uds"),
        (["--per-node", "-tp", "5"], "one node has only 0-3"),
    ],
)
def test_refusals(root, flags, cause, capsys):
    assert main(["serve", "model", "--dry-run", "--sysroot", root, *flags]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("broken", [False, True])
def test_plain_affinity_where_numactl_is_missing_or_forbidden(
    tmp_path, broken, monkeypatch, capsys
):
    if broken:
        write(tmp_path, {"numactl": "#!/bin/sh\necho 'set_mempolicy: not permitted' >&2; exit 1"})
        (tmp_path / "numactl").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["serve", "--numactl", "--dry-run", "model"]) == 0
    output = capsys.readouterr()
    assert " taskset -c " in output.out
    assert ("not permitted" if broken else "not installed") in output.err


@pytest.mark.parametrize(("script", "count"), [("serve_numactl.sh", 1), ("serve_per_node.sh", 2)])
def test_scripts_plan_with_nothing_installed(root, script, count):
    command = [SCRIPTS / script, "model", "--dry-run", "--sysroot", root]
    env = {"PATH": os.defpath, "PYTHON": os.path.realpath(sys.executable)}
    lines = subprocess.check_output(command, env=env, cwd=root, text=True).splitlines()
    assert [" numactl " in line for line in lines] == [True] * count


@pytest.mark.skipif(shutil.which("numactl") is None, reason="numactl is not installed")
def test_the_script_becomes_the_server(tmp_path):
    write(tmp_path, {"vllm": f"#!{sys.executable}{REPORTER}"})
    (tmp_path / "vllm").chmod(0o755)
    (tmp_path / "python").symlink_to(os.path.realpath(sys.executable))
    command = f'#!/bin/sh\nexec {tmp_path}/python -m cpu_backend.cli "$@"'
    write(tmp_path, {"cpu-backend": command})
    (tmp_path / "cpu-backend").chmod(0o755)
    cpu = max(os.sched_getaffinity(0))
    with subprocess.Popen(
        ["taskset", "-c", str(cpu), SCRIPTS / "serve_numactl.sh", "model", "--seed", "1"],
        env={"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHONPATH": str(SCRIPTS.parent)},
        stdout=subprocess.PIPE,
    ) as server:
        report = json.loads(server.stdout.readline())
        server.terminate()
        assert server.stdout.read() == b"SIGTERM\n"
    assert report == {"argv": ["serve", "model", "--seed", "1"], "cpus": [cpu], "env": "1"}


def supervisor(*replicas):
    cpu = str(max(os.sched_getaffinity(0)))
    command = [sys.executable, "-c", SUPERVISOR, REPORTER, cpu, *replicas]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize(
    ("sent", "heard", "status"),
    [("SIGTERM", "SIGTERM", 0), ("SIGINT", "SIGINT", 0), ("SIGKILL", "SIGTERM", -9)],
)
def test_every_replica_hears_a_signal(sent, heard, status):
    with supervisor("a", "b") as process:
        reports = [json.loads(process.stdout.readline()) for _ in range(2)]
        process.send_signal(signal.Signals[sent])
        assert process.stdout.read().split() == [heard] * 2
    assert process.returncode == status
    assert [report["cpus"] for report in reports] == [[max(os.sched_getaffinity(0))]] * 2


def test_a_failed_replica_stops_the_rest():
    with supervisor("a", "fail") as process:
        process.communicate(timeout=60)
    assert process.returncode == 3
