"""Keys, limits and the exit status of real servers."""

import re

import httpx
import psutil
import pytest

from tests.engine.servers import server

full = pytest.mark.full
LIMIT = {"VLLM_MAX_N_SEQUENCES": "8"}
KEY = {"Authorization": "Bearer k"}


def ask(running, method, path, body=None, headers=KEY):
    url = running.url + path
    return httpx.request(method, url, json=body, headers=headers, trust_env=False, timeout=120)


def open_routes(running):
    """Of all that the server has listed in its log."""
    listed = re.findall(r"Route: (\S+), Methods: (\w+)", running.log())
    assert len(listed) > 15
    return {
        path for path, method in listed if ask(running, method, path, {}, {}).status_code != 401
    }


def assert_bounded(running, path, make_body, most):
    assert (answer := ask(running, "POST", path, make_body(most))).status_code == 200, answer.text
    answer = ask(running, "POST", path, make_body(most + 1))
    assert answer.status_code == 400 and "VLLM_MAX_N_SEQUENCES" in answer.text, answer.text


def chats(count):
    return [[{"role": "user", "content": "a"}]] * count


def test_a_million_sequences_are_refused(smol_server):
    answer = ask(smol_server, "POST", "/v1/completions", {"prompt": ["a"] * 64, "n": 16384})
    assert answer.status_code == 400 and "1048576 sequences" in answer.text
    assert ask(smol_server, "GET", "/health").status_code == 200


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "chat.jinja"
    path.write_text("{% for message in messages %}{{ message.content }}!{% endfor %}")
    return f"--chat-template={path}"


@pytest.fixture(scope="class")
def running(worded_model, template, tmp_path_factory):
    (config := tmp_path_factory.mktemp("config") / "server.yaml").write_text("api-key: k\n")
    with server(worded_model, f"--config={config}", template, env=LIMIT) as running:
        yield running


@full
class TestGenerating:
    def test_every_route_needs_the_key(self, running):
        assert open_routes(running) == {"/health", "/version", "/metrics"}

    @pytest.mark.parametrize("path", ["/v1/completions", "/invocations"])
    @pytest.mark.parametrize("more", [{}, {"stream": True}, {"use_beam_search": True}], ids=str)
    @pytest.mark.parametrize("prompt", ["a", [5, 6]], ids=str)
    def test_prompts_times_n(self, running, path, more, prompt):
        body = {"n": 2, "max_tokens": 1, **more}
        assert_bounded(running, path, lambda count: {"prompt": [prompt] * count, **body}, 4)

    def test_lists_of_conversations_and_items(self, running):
        batch, scoring = {"max_tokens": 1}, {"query": "a", "label_token_ids": [5]}
        path = "/v1/chat/completions/batch"
        assert_bounded(running, path, lambda count: {"messages": chats(count), **batch}, 8)
        path = "/generative_scoring"
        assert_bounded(running, path, lambda count: {"items": ["b"] * count, **scoring}, 8)

    def test_tokens_and_messages_are_not_prompts(self, running):
        body = {"n": 8, "max_tokens": 1}
        for path, prompt in (
            ("/v1/completions", {"prompt": [5] * 20}),
            ("/v1/chat/completions", {"messages": chats(1)[0] * 20}),
        ):
            answer = ask(running, "POST", path, body | prompt)
            assert answer.status_code == 200, answer.text

    def test_a_request_to_scale_fails_alone(self, running):
        answer = ask(running, "POST", "/scale_elastic_ep", {"new_data_parallel_size": 2})
        assert answer.status_code == 400 and "number of replicas" in answer.text
        assert ask(running, "POST", "/v1/completions", {"prompt": "a"}).status_code == 200


@full
def test_fresh_replicas_draw_differently(worded_model):
    body, texts = {"prompt": "a", "temperature": 2, "max_tokens": 16, "ignore_eos": True}, set()
    for _ in range(2):
        with server(worded_model) as replica:
            texts.add(ask(replica, "POST", "/v1/completions", body).json()["choices"][0]["text"])
    assert len(texts) == 2


@full
def test_a_pooling_server_and_the_death_of_its_engine(template):
    model = "sentence-transformers/all-MiniLM-L6-v2"
    with server(model, template, env={**LIMIT, "VLLM_API_KEY": "k"}) as running:
        assert open_routes(running) == {"/health", "/version", "/metrics"}
        for path, make_body in (
            ("/v1/embeddings", lambda count: {"input": ["a"] * count}),
            ("/v1/embeddings", lambda count: {"messages": chats(count)}),
            ("/v2/embed", lambda count: {"texts": ["a"] * count}),
            ("/rerank", lambda count: {"query": "a", "documents": ["b"] * count}),
        ):
            assert_bounded(running, path, make_body, 8)
        children = psutil.Process(running.pid).children()
        next(child for child in children if "EngineCore" in child.name()).kill()
        assert running.process.wait(120) != 0
