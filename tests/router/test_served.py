"""`cpu-backend serve --models`, with real servers and the real client."""

import contextlib
import json
import re
import signal
import subprocess
import time
from pathlib import Path

import httpx
import openai
import psutil
import pytest
import yaml

from tests.distributed.support import assert_all_end, endless_stream
from tests.engine.hub import download
from tests.engine.servers import COMMANDS, listening, process, wait_for
from tests.engine.support import SMOL
from tests.models import media
from tests.models.adapters import make_adapter

full = pytest.mark.full
KEY = {"Authorization": "Bearer unused"}
CHAT = {"model": SMOL, "quantization": "cpu_int8", "max-model-len": 2048}
QUESTION = {"messages": [{"role": "user", "content": media.QUERY}], "temperature": 0}


def written(folder, models):
    for options in models.values():
        download(options["model"])
    (folder / "models.yaml").write_text(yaml.safe_dump(models, sort_keys=False))
    return folder / "models.yaml"


@contextlib.contextmanager
def routed(folder, models, *flags, env=None):
    command = [COMMANDS / "cpu-backend", "serve", "--models", written(folder, models), *flags]
    with listening(command, {"VLLM_API_KEY": "unused", **(env or {})}) as running:
        yield running


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    models = {
        "chat": CHAT | {"idle-seconds": 1},
        "embed": {"model": media.MINILM, "served-model-name": "minilm"},
    }
    with routed(tmp_path_factory.mktemp("router"), models) as started:
        yield started


def http(running, method, path, **options):
    options.setdefault("headers", KEY)
    return httpx.request(method, running.url + path, trust_env=False, timeout=120, **options)


def metric(running, name, model):
    page = http(running, "GET", "/metrics", headers={}).text
    values = re.findall(rf'^{name}{{.*model_name="{model}".*}} (\S+)$', page, re.M)
    return sum(map(float, values)) if values else None


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def answer(running, model="chat"):
    with running.client() as client:
        reply = client.chat.completions.create(model=model, max_tokens=8, **QUESTION)
    return reply.choices[0].message.content


def server_of(running, name):
    return psutil.Process(int(re.findall(rf"{name} is ready, as process (\d+)", running.log())[-1]))


def test_each_request_reaches_its_model(running):
    with running.client() as client:
        assert [each.id for each in client.models.list()] == ["chat", "embed", "minilm"]
        chunks = client.chat.completions.create(model="chat", max_tokens=8, stream=True, **QUESTION)
        pieces = [chunk.choices[0].delta.content or "" for chunk in chunks]
        assert len(client.embeddings.create(model="minilm", input="Hi").data[0].embedding) == 384
    assert "Paris" in "".join(pieces) == answer(running)
    assert (
        http(running, "POST", "/tokenize?model=embed", json={"prompt": "Hi"}).json()["count"] == 3
    )
    assert metric(running, "vllm:request_success_total", "embed") == 1
    assert "WARNING" not in running.log()


def test_a_request_without_a_known_model(running):
    with (
        running.client() as client,
        pytest.raises(openai.NotFoundError, match="chat, embed, minilm"),
    ):
        client.embeddings.create(model="other", input="Hi")
    for body in (b"{}", b"[", b"[" * 10**5, b'{"model": 5}', b"\xff", b""):
        assert http(running, "POST", "/v1/embeddings", content=body).status_code == 400
    assert (
        http(running, "POST", "/v1/embeddings", content=rb'{"model": "\ud800"}').status_code == 404
    )


def test_one_key_guards_all_but_the_probes(running):
    for path in ("/v1/models", "/tokenize?model=chat", "/health/../v1/models", "/anything"):
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": b"Bearer \xe9"}):
            assert http(running, "GET", path, headers=headers).status_code == 401
    for path in ("/health", "/health?model=chat", "/version", "/metrics"):
        assert http(running, "GET", path, headers={}).status_code == 200
    asking = {"Origin": "http://localhost", "Access-Control-Request-Method": "POST"}
    assert http(running, "OPTIONS", "/v1/embeddings", headers=asking).status_code == 200
    ports = psutil.Process(running.pid).children(recursive=True)
    listeners = [c for p in ports for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    assert {each.laddr.ip for each in listeners} <= {"127.0.0.1"}  # Those of gloo.


def test_an_idle_model_sleeps_and_no_client_can_order_that(running):
    eventually(lambda: metric(running, "cpu_backend_asleep", "chat"))
    assert "Paris" in answer(running)
    order = KEY | {"X-CPU-Backend-Order": "sleep"}
    for path in ("/", "/sleep"):
        assert http(running, "POST", f"{path}?model=embed", headers=order).status_code == 404
    assert metric(running, "cpu_backend_asleep", "embed") == 0


def test_a_client_that_hangs_up_ends_its_request(running):
    body = {"model": "chat", "prompt": "Hi", "max_tokens": 2000, "ignore_eos": True, "n": 8}
    before = metric(running, "vllm:generation_tokens_total", "chat")
    with running.client() as client:
        endless_stream(client, "chat").close()
    with pytest.raises(httpx.ReadTimeout):
        url = f"{running.url}/v1/completions"
        httpx.post(url, json=body, headers=KEY, trust_env=False, timeout=1)
    eventually(lambda: metric(running, "cpu_backend_asleep", "chat"))
    assert metric(running, "vllm:generation_tokens_total", "chat") - before < 4000
    assert "Traceback" not in running.log()


@pytest.mark.parametrize("part", ["server", pytest.param("engine", marks=full)])
def test_a_killed_model_comes_back_and_the_others_go_on(running, part):
    restarts = metric(running, "cpu_backend_model_restarts_total", "chat")
    server = server_of(running, "chat")
    (engine,) = server.children()
    with running.client() as client:
        stream = endless_stream(client, "chat")
        (server if part == "server" else engine).kill()
        with pytest.raises(openai.APIError):
            list(stream)
        assert client.embeddings.create(model="embed", input="Hi").data
    assert_all_end([server, engine], time.monotonic() + 60)
    assert http(running, "GET", "/health").status_code == 200
    eventually(lambda: metric(running, "cpu_backend_model_restarts_total", "chat") == restarts + 1)
    assert "Paris" in answer(running)


@full
def test_a_stuck_model_is_restarted(running):
    (engine,) = server_of(running, "embed").children()
    engine.suspend()
    eventually(lambda: metric(running, "cpu_backend_model_restarts_total", "embed") == 1)
    with running.client() as client:
        assert client.embeddings.create(model="embed", input="Hi").data


def test_a_stop_leaves_nothing(running):
    processes = psutil.Process(running.pid).children(recursive=True)
    (folder,) = {
        c.laddr.rsplit("/", 2)[0]
        for c in server_of(running, "embed").net_connections("unix")
        if c.laddr.endswith("/http")
    }
    running.process.terminate()
    assert running.process.wait(60) == 0
    assert_all_end(processes, time.monotonic() + 30)
    assert not Path(folder).exists()


@full
def test_models_that_do_not_fit_together_take_turns(tmp_path):
    own = CHAT | {"kv-cache-memory-bytes": "1G"}
    with routed(
        tmp_path, {"a": own, "b": own}, env={"CPU_BACKEND_REPLICA_MEMORY": "3.7"}
    ) as running:
        for name, other in ("ab", "ba", "ab"):
            assert "Paris" in answer(running, name)
            assert metric(running, "cpu_backend_asleep", other) == 1
        processes = psutil.Process(running.pid).children(recursive=True)
        running.process.kill()
        assert_all_end(processes, time.monotonic() + 60)


@full
def test_forms_adapters_ranks_and_a_drain(tmp_path):
    make_adapter(SMOL, tmp_path / "adapter", 1, ["q_proj"])
    tuned = {"enable-lora": True, "lora-modules": [f"tuned={tmp_path / 'adapter'}"]}
    models = {"chat": CHAT | tuned, "ears": {"model": media.WHISPER, "idle-seconds": 0}}
    models["ranks"] = {"model": media.MINILM, "tensor-parallel-size": 2, "idle-seconds": 0}
    sound, _ = media.speech()
    with routed(tmp_path, models, "--shutdown-timeout=60") as running, running.client() as client:
        heard = client.audio.transcriptions.create(model="ears", file=("a.wav", sound))
        assert "you" in heard.text.lower()
        assert answer(running, "tuned") != answer(running)
        assert client.embeddings.create(model="ranks", input="Hi").data
        options = {"max_tokens": 200, "stream": True, "extra_body": {"ignore_eos": True}}
        stream = client.completions.create(model="chat", prompt="Hi", **options)
        next(stream)
        running.process.send_signal(signal.SIGINT)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert running.process.wait(60) == 0


@full
@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ({"served-model-name": "a"}, "'a' names more than one"),
        ({"max-model-len": 10**6}, "b: vLLM could not start"),
        ({}, "These models do not fit"),
    ],
)
def test_a_bad_set_is_refused_before_any_start(tmp_path, second, cause):
    path = written(tmp_path, {"a": CHAT, "b": CHAT | second})
    command = [COMMANDS / "cpu-backend", "serve", "--models", path, "--port=0"]
    with process(command, {"CPU_BACKEND_REPLICA_MEMORY": "1.9"}) as (child, log):
        assert child.wait(300) == 1
        output = log.read_text()
    assert cause in output and "Starting" not in output and "Traceback" not in output


@full
def test_a_stop_during_a_start_leaves_nothing(tmp_path):
    path = written(tmp_path, {"a": CHAT})
    with process([COMMANDS / "cpu-backend", "serve", "--models", path, "--port=0"]) as (child, log):
        wait_for("Initializing a V1", child, log)
        processes = psutil.Process(child.pid).children(recursive=True)
        child.terminate()
        assert child.wait(60) == 0
        assert_all_end(processes, time.monotonic() + 30)


@full
def test_plan_takes_the_same_file(tmp_path):
    path = written(tmp_path, {"chat": CHAT, "embed": {"model": media.MINILM}})
    command = [COMMANDS / "cpu-backend", "plan", "--json", "--models", path]
    report = json.loads(subprocess.check_output(command))
    assert report["fits"] and report["all_stay_awake"]
    chat, embed = report["models"].values()
    assert chat["asleep_bytes"] + 135e6 < chat["least_bytes"] < chat["share_bytes"]
    assert embed["least_bytes"] == embed["share_bytes"]
