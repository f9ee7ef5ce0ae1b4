"""The key, on every route that vLLM's app can have."""

import re

import pytest
from starlette.routing import Mount, WebSocketRoute
from starlette.testclient import TestClient, WebSocketDenialResponse
from vllm.entrypoints.launchers.app import build_app

OPEN = {"/health", "/version", "/metrics"}
TASKS = {
    "generating": ("generate", "transcription", "realtime"),
    "pooling": ("embed", "classify", "token_embed", "token_classify"),
}


def routes_of(router):
    for route in router.routes:
        if hasattr(route, "path"):
            yield route
        else:
            yield from routes_of(route.original_router)


def status(client, route, prefix):
    path = prefix + re.sub(r"\{.*?\}", "x", route.path)
    if isinstance(route, WebSocketRoute):
        with pytest.raises(WebSocketDenialResponse) as denial, client.websocket_connect(path):
            pass
        return {denial.value.status_code}
    methods = ["GET"] if isinstance(route, Mount) else [*route.methods, "OPTIONS"]
    return {client.request(method, path).status_code for method in methods}


@pytest.mark.parametrize("root", ["", "/proxy", "/health"])
@pytest.mark.parametrize("kind", TASKS)
def test_only_health_version_and_metrics_are_open(parse, monkeypatch, kind, root):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    flags = ["--api-key=k", "--enable-offline-docs", f"--root-path={root}"]
    app = build_app(parse("serve", "m", *flags), TASKS[kind])
    client = TestClient(app, raise_server_exceptions=False)
    routes = list(routes_of(app))
    assert {"/invocations", "/tokenize", "/static", "/sleep"} <= {route.path for route in routes}
    assert {route.path for route in routes if status(client, route, root) != {401}} == OPEN


@pytest.mark.parametrize("from_variable", [False, True])
def test_the_key_and_a_browsers_preflight_pass(parse, monkeypatch, from_variable):
    monkeypatch.setenv("VLLM_API_KEY", "k\r" if from_variable else "other")
    flags = [] if from_variable else ["--api-key", "j", "k"]
    flags += ['--allowed-origins=["http://page"]']
    flags += ["--middleware=starlette.middleware.gzip.GZipMiddleware"]
    client = TestClient(build_app(parse("serve", "m", *flags), ("generate",)))
    for key, expected in (("k", 200), ("other", 401), ("", 401)):
        answer = client.get("/docs", headers={"Authorization": f"Bearer {key}"})
        assert answer.status_code == expected
    preflight = {"Origin": "http://page", "Access-Control-Request-Method": "POST"}
    assert client.options("/tokenize", headers=preflight).status_code == 200
    assert client.post("/tokenize", headers=preflight).status_code == 401
