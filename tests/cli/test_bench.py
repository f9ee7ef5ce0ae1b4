import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest

from cpu_backend.cli import bench
from cpu_backend.errors import Refusal
from cpu_backend.plugin.benchmark import Workload, rates
from cpu_backend.plugin.command import Flags, read_flags

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# From its config.json: 30 layers of width 576, 3 KV heads of 64, an MLP of 1536, 49152 tokens.
HEAD = 49152 * 576
BODY = 30 * 576 * (2 * 576 + 2 * 192 + 3 * 1536)


@pytest.fixture(scope="module")
def report() -> dict[str, Any]:
    command = [str(Path(sys.executable).with_name("cpu-backend")), "bench", MODEL, "--json"]
    command += ["--rounds", "2", "--quantization", "cpu_int8", "--max-model-len", "256"]
    command += ["--threads", "1"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_flags_reach_the_engine(report):
    assert report["cases"]["prefill"]["prompt_tokens"] == 255
    assert 1 < report["weights"]["held_bytes"] / (BODY + HEAD) < 1.2


def test_the_machine_and_a_sweep_of_threads_are_recorded(report):
    assert report["machine"]["allowed_cpus"] == sorted(os.sched_getaffinity(0))
    [alone] = report["sweep"]
    assert alone["threads"] == 1 and alone["cases"].keys() == report["cases"].keys()


def test_rates_follow_from_the_size_of_the_model(report):
    prefill, decode, batch = (report["cases"][name] for name in ("prefill", "decode", "batch"))
    assert all(len(case["samples"]) == 2 for case in (prefill, decode, batch))
    assert prefill["flops"] / prefill["tokens_per_second"] == pytest.approx(2 * (BODY + HEAD / 255))
    assert batch["flops"] / batch["tokens_per_second"] == pytest.approx(2 * (BODY + HEAD))
    step_bytes = decode["bytes_per_second"] / decode["tokens_per_second"]
    assert step_bytes == pytest.approx(report["weights"]["held_bytes"], rel=0.01)
    assert batch["bytes_per_second"] / batch["tokens_per_second"] == pytest.approx(step_bytes / 16)


def test_table_shows_every_case_and_op(report):
    names = [
        line.split("|")[1].strip() for line in bench.render(report).splitlines() if "|" in line
    ]
    ops = set(report["cases"]["decode"]["op_seconds"])
    assert any("attention" in op for op in ops)
    assert {"prefill", "decode", "batch", "other", *ops} <= set(names)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "name the model"),
        ([MODEL, "--rounds", "0"], "at least 1"),
        ([MODEL, "--threads", "1,x"], "'x' is not a whole number"),
        ([MODEL, "--threads", "1, 99999"], "asks for 99999"),
    ],
)
def test_bad_arguments_stop_at_once(argv, message, capsys):
    with pytest.raises(SystemExit) as stop:
        bench.main(argv)
    assert stop.value.code == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "words",
    [
        ["--config", "{file}"],
        ["--config={file}", "--dtype", "half"],
        ["--max_model_len", "99", "--dtype=half", "org/m"],
        ["--max-model-l=99", "--model", "org/m", "--dty", "half"],
    ],
)
def test_flags_are_read_as_the_server_reads_them(words, tmp_path):
    (file := tmp_path / "c.yaml").write_text(
        "model: org/m\nport: 1\nmax_model_len: 99\ndtype: half"
    )
    flags = read_flags([word.format(file=file) for word in words])
    assert flags == Flags("org/m", {"max_model_len": 99, "dtype": "half"})


def test_the_command_line_wins_over_the_file(tmp_path):
    (file := tmp_path / "c.yaml").write_text("model: a\nserved-model-name: [x, y]\ndtype: half")
    flags = read_flags(["b", "--dtype", "float", "--config", str(file)], default_model="c")
    assert flags == Flags("b", {"served_model_name": ["x", "y"], "dtype": "float"})
    with pytest.raises(Refusal, match="Name the model"):
        read_flags(["--quantization", "cpu_int4"])


@pytest.mark.full
@pytest.mark.parametrize(
    "model", ["sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"]
)
def test_a_model_that_pools_is_measured(model, tmp_path):
    (file := tmp_path / "c.yaml").write_text(f"model: {model}")
    command = [sys.executable, "-m", "cpu_backend.cli", "bench", "--json", "--config", file]
    output = subprocess.check_output([*command, "--rounds=1", "--api-key", "secret"], text=True)
    found = json.loads(output)
    passages = found["cases"]["passages"]
    assert passages["tokens_per_second"] == pytest.approx(200 * passages["texts_per_second"])
    assert any("attention" in op for op in passages["op_seconds"]) and "secret" not in output
    assert "texts/s" in bench.render(found)


def test_decoding_is_timed_only_while_all_streams_do_it():
    # The second stream joins after a slow step, and so also ends one step later.
    arrivals = [(1.0, 0), (5.0, 0), (5.0, 1), (5.5, 0), (5.5, 1), (6.0, 0), (6.0, 1), (6.1, 1)]
    assert rates(Workload(2, 10, 3), arrivals) == {"prefill": 20 / 5, "decode": 4 / 1}


def test_streams_that_ran_in_turn_give_no_rate():
    with pytest.raises(Refusal, match="never decoded together"):
        rates(Workload(2, 10, 1), [(1.0, 0), (2.0, 0), (3.0, 1), (4.0, 1)])
