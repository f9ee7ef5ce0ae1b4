"""The log, probes, metrics and exits of real servers."""

import base64
import io
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoTokenizer

from cpu_backend.kernels import library
from cpu_backend.plugin.server import monitor
from tests.distributed.support import endless_stream
from tests.engine.servers import server, wait_for
from tests.engine.support import SMOL, two_cpus
from tests.models import small
from tests.models.media import MINILM, RERANKER, SMOLVLM, picture

full = pytest.mark.full
COMPLETION = {"prompt": [5, 6, 7], "max_tokens": 3, "temperature": 0, "ignore_eos": True}
# vLLM's and Python's warnings, and those in PyTorch's format.
COMPLAINT = re.compile(r"^.*(?:WARNING|ERROR|Warning:|Traceback).*$|^[WE]\d{4} .*$", re.MULTILINE)


def ask(running, path, body=None):
    method = "GET" if body is None else "POST"
    return httpx.request(method, running.url + path, json=body, trust_env=False, timeout=120)


def ours(running):
    """Each sample of our metrics, by its name and its labels' values."""
    families = list(text_string_to_metric_families(ask(running, "/metrics").text))
    assert any(family.name.startswith("vllm") for family in families)
    samples = (each for family in families for each in family.samples)
    return {
        (each.name.removeprefix("cpu_backend_"), *each.labels.values()): each.value
        for each in samples
        if each.name.startswith("cpu_backend_")
    }


def wait_for_status(running, status, seconds):
    deadline = time.monotonic() + seconds
    while ask(running, "/health").status_code != status:
        assert time.monotonic() < deadline, running.log()
        time.sleep(0.5)


@pytest.mark.parametrize(
    "model",
    [
        MINILM,
        pytest.param(RERANKER, marks=full),
        pytest.param(SMOL, marks=full),
    ],
)
def test_an_ordinary_life_logs_one_summary_and_no_warning(model):
    with server(model) as running:
        assert ask(running, "/health_generate").status_code == 200
        running.process.terminate()
        assert running.process.wait(60) == 0
        log = running.log()
    assert COMPLAINT.findall(log) == []
    (summary,) = re.findall(r"cpu-backend \d.*", log)
    assert (
        f"cpu-backend {version('cpu-backend')}. Variant: {library.variant()}. Threads: " in summary
    )
    assert re.search(r"Memory: .* Steps: replayed\. Drafter: .* Store: /.* entries found", summary)


@full
def test_a_cast_and_a_models_own_sampling_defaults_are_no_warnings(tmp_path):
    model = small.small_model(tmp_path, "llama")
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(model)
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.6, "do_sample": true}')
    with server(model, "--dtype=bfloat16") as running:
        assert "sampling parameters have been overridden" in running.log()
        assert COMPLAINT.findall(running.log()) == []


def test_metrics_follow_the_engine(smol_server):
    assert COMPLAINT.findall(smol_server.log().partition("startup complete")[0]) == []
    before = ours(smol_server)
    ask(smol_server, "/v1/completions", COMPLETION).raise_for_status()
    after = ours(smol_server)
    replayed, eager = (("steps_total", "0", mode, "0") for mode in ("replayed", "eager"))
    assert (after[replayed] - before[replayed], after[eager] - before[eager]) == (3, 0)
    (info,) = (key for key in after if key[0] == "info")
    assert {version("cpu-backend"), library.variant()} <= set(info)
    looked_up = (after[f"store_{end}_total", "0", "weights", "0"] for end in ("hits", "misses"))
    assert sum(looked_up) == 1

    (engine,) = (p for p in psutil.Process(smol_server.pid).children() if "Engine" in p.name())
    resident, seconds = (
        after["memory_resident_bytes", "0", "0"],
        ("engine_cpu_seconds_total", "0", "0"),
    )
    assert resident == pytest.approx(engine.memory_info().rss, rel=0.05)
    assert resident < after["memory_planned_bytes", "0", "0"]
    assert before[seconds] < after[seconds] == pytest.approx(sum(engine.cpu_times()[:2]), abs=0.5)
    assert f"Threads: {after['threads', '0', '0']:.0f}." in smol_server.log()


def test_an_engine_that_computes_is_given_much_longer():
    assert monitor.is_stuck(seconds_waited=35, seconds_idle=35)
    assert not monitor.is_stuck(seconds_waited=600, seconds_idle=2)
    assert monitor.is_stuck(seconds_waited=1000, seconds_idle=2)


@full
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=two_cpus)])
def test_a_stopped_engine_fails_the_probe_until_it_goes_on(worded_model, ranks):
    with server(worded_model, f"-tp={ranks}") as running, ThreadPoolExecutor() as pool:
        processes = psutil.Process(running.pid).children(recursive=True)
        last = [each for each in processes if each.name().startswith("VLLM::")][-1]
        last.suspend()
        waiting = pool.submit(ask, running, "/v1/completions", COMPLETION)
        try:
            time.sleep(10)
            assert ask(running, "/health").status_code == 200
            wait_for_status(running, 503, seconds=45)
            assert ask(running, "/v1/completions", COMPLETION).status_code == 503
            assert ours(running)
        finally:
            last.resume()
        assert waiting.result().status_code == 200
        wait_for_status(running, 200, seconds=10)


@full
def test_a_draining_server_finishes_its_requests_and_takes_no_more():
    flags = ("--shutdown-timeout=600", "--max-model-len=512")
    with server(SMOL, *flags) as running, running.client() as client:
        stream = endless_stream(client, SMOL)
        running.process.terminate()
        wait_for("draining in-flight requests", running.process, running.log_path)
        assert ask(running, "/health").status_code == 503
        for is_streamed in (False, True):
            refused = ask(running, "/v1/completions", COMPLETION | {"stream": is_streamed})
            assert refused.status_code == 503 and "shutting down" in refused.text
        assert ours(running)
        assert [each.choices[0].finish_reason for each in stream].count("length") == 64
        assert running.process.wait(60) == 0


@full
@pytest.mark.parametrize("servers", [1, 2])
def test_a_sleeping_server_says_so(worded_model, servers):
    flags, env = [f"--api-server-count={servers}"], {"VLLM_SERVER_DEV_MODE": "1"}
    with server(worded_model, *flags, env=env) as running:
        answer = ask(running, "/v1/completions", COMPLETION).json()["choices"]
        ask(running, "/sleep", {}).raise_for_status()
        time.sleep(5 * (servers - 1))  # The other hears of it with its next question.
        for is_streamed in (False, True) * 2:
            refused = ask(running, "/v1/completions", COMPLETION | {"stream": is_streamed})
            assert refused.status_code == 503 and "asleep" in refused.text
        assert ask(running, "/health").status_code == 200
        assert ask(running, "/tokenize", {"prompt": "a"}).status_code == 200
        assert ours(running)["asleep", "0", "0"] == 1
        ask(running, "/wake_up", {}).raise_for_status()
        for _ in range(4):
            assert ask(running, "/v1/completions", COMPLETION).json()["choices"] == answer


@full
@two_cpus
@pytest.mark.parametrize("flag", ["-tp=2", "-pp=2", "-dp=2"])
def test_two_ranks_stop_cleanly(worded_model, flag):
    with server(worded_model, flag) as running:
        port = int(running.url.rpartition(":")[2])
        processes = psutil.Process(running.pid).children(recursive=True)
        ranks = [each for each in processes if re.match("VLLM::(Engine|Worker)", each.name())]
        ports = [each.laddr.port for rank in ranks for each in rank.net_connections()]
        assert len(ranks) >= 2 and port not in ports
        ask(running, "/v1/completions", COMPLETION).raise_for_status()
        assert len([key for key in ours(running) if key[0] == "threads"]) == 2
        running.process.send_signal(signal.SIGTERM)
        assert running.process.wait(60) == 0
        assert "Traceback" not in running.log()


@full
def test_tensors_in_shared_memory_get_a_spawned_engine():
    picture().save(png := io.BytesIO(), "PNG")
    image = {"url": f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"}
    message = {"role": "user", "content": [{"type": "image_url", "image_url": image}]}
    flags = ["--mm-tensor-ipc=torch_shm", '--mm-processor-kwargs={"do_image_splitting": false}']
    with server(SMOLVLM, *flags, "--max-model-len=2048") as running:
        body = {"messages": [message], "max_tokens": 1}
        ask(running, "/v1/chat/completions", body).raise_for_status()


@full
def test_the_store_is_found_offline(tmp_path):
    env = {"CPU_BACKEND_CACHE_DIR": str(tmp_path)}
    for offline, found in (("0", 0), ("1", 2)):
        with server(SMOL, "-q=cpu_int8", env=env | {"HF_HUB_OFFLINE": offline}) as running:
            assert f"{found} of 2 entries found" in running.log()
