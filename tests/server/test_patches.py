"""One test for each patch of the server and its sockets. When one fails, drop that patch."""

import inspect

from vllm.distributed.kv_events import ZmqEventPublisher
from vllm.distributed.utils import create_tcp_store
from vllm.entrypoints.cli import serve
from vllm.entrypoints.launchers import launcher
from vllm.entrypoints.openai.completion import protocol, serving
from vllm.entrypoints.serve.middleware import authenticate
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.async_llm import AsyncLLM


def test_vllm_still_ignores_a_config_file_after_an_equals_sign():
    parser = FlexibleArgumentParser()
    parser.add_argument("--config")
    parse = inspect.unwrap(FlexibleArgumentParser.parse_args)
    assert parse(parser, ["--config=absent.yaml"]).config == "absent.yaml"


def test_vllm_still_guards_only_some_prefixes():
    assert not "/invocations".startswith(authenticate.GUARDED_PREFIX)


def test_vllm_still_bounds_prompts_and_n_apart():
    protocol.CompletionRequest(prompt=["a"] * 64, n=16384)
    assert "MAX_N_SEQUENCES" not in inspect.getsource(serving)


def test_vllm_still_makes_metrics_before_it_checks_that_it_can_scale():
    source = inspect.getsource(AsyncLLM._scale_elastic_ep)
    assert "range(new_data_parallel_size)" in source and "enable_elastic_ep" not in source


def test_vllm_still_ends_without_an_error_when_an_engine_dies():
    for module in (launcher, serve):
        source = inspect.getsource(module)
        assert not any(end in source for end in ("exit(1)", "SystemExit(1)", "raise EngineDead"))


def test_vllm_still_leaves_it_to_pytorch_where_a_store_listens():
    source = inspect.getsource(create_tcp_store)
    assert "TCPStore(host_name=host, port=port, **kwargs)" in source


def test_the_publisher_of_events_still_connects_to_a_named_host():
    assert not inspect.unwrap(ZmqEventPublisher._is_bind_endpoint)("tcp://127.0.0.1:5557")


def test_vllm_still_admits_requests_to_a_sleeping_engine():
    assert "sleep" not in inspect.getsource(AsyncLLM.check_admission)


def test_vllm_still_looks_for_others_on_its_port_as_it_stops():
    assert "process.cmdline()" in inspect.getsource(launcher.serve_http)


def test_vllm_still_ignores_the_hard_limit_on_files():
    assert "(target_soft_limit, current_hard)" in inspect.getsource(launcher.set_ulimit)
