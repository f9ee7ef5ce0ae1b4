"""The default host, keys and --config, through vLLM's own parsers."""

import importlib.metadata
import re
from pathlib import Path

import pytest
import vllm
from vllm import AsyncEngineArgs, EngineArgs
from vllm.config import KVEventsConfig
from vllm.utils.argparse_utils import FlexibleArgumentParser

from cpu_backend.errors import Refusal

BATCH = ["run-batch", "-i", "in", "-o", "out", "--enable-metrics"]


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (path := tmp_path / "server.yaml").write_bytes(text.encode(encoding))
        return path

    return write


@pytest.mark.parametrize(
    ("words", "host"),
    [
        (["serve", "m"], "127.0.0.1"),
        (["serve", "m", "--grpc"], "127.0.0.1"),
        (["serve", "m", "--host", ""], "127.0.0.1"),
        (["serve", "m", "--host", "0.0.0.0"], "0.0.0.0"),
        (BATCH, "127.0.0.1"),
        ([*BATCH, "--url", "10.0.0.1"], "10.0.0.1"),
        ([*BATCH, "--url", "10.0.0.1", "--host", "127.0.0.1"], "127.0.0.1"),
    ],
)
def test_the_host_is_loopback_unless_one_is_named(parse, words, host):
    assert parse(*words).host == host


def test_each_server_has_a_seed_of_its_own(parse):
    from vllm.entrypoints.common.cli_args import make_arg_parser

    another = make_arg_parser(FlexibleArgumentParser()).parse_args([])
    assert parse("serve", "m").seed != another.seed
    assert parse("serve", "m", "--seed=0").seed == parse(*BATCH).seed == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("joined", [True, False])
def test_a_config_file_is_read_however_it_is_named_and_saved(parse, config, joined, encoding):
    path = config("host: 10.0.0.1\r\napi_key: k\r\nport: 9000\r\nseed: 3\r\n", encoding)
    named = [f"--config={path}"] if joined else ["--config", path]
    args = parse("serve", "m", "--port=9001", *named)
    assert (args.host, args.api_key, args.port, args.seed) == ("10.0.0.1", ["k"], 9001, 3)


def test_other_commands_read_it_too(parse, config):
    named = f"--config={config('seed: 3')}"
    assert parse(*BATCH, named).seed == 3
    assert EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args([named]).seed == 3


def test_a_programs_own_config_flag_is_left_alone(parse):
    parser = FlexibleArgumentParser()
    parser.add_argument("--config")
    assert parser.parse_args(["--config=own.json"]).config == "own.json"


def test_a_programs_own_host_and_key_are_left_alone():
    parser = FlexibleArgumentParser()
    parser.add_argument("--host", default="10.0.0.1")
    parser.add_argument("--api-key", default="own")
    args = AsyncEngineArgs.add_cli_args(parser).parse_args([])
    assert (args.host, args.api_key) == ("10.0.0.1", "own")


def test_the_grpc_module_defaults_to_loopback():
    # The module itself cannot be imported without an optional package.
    source = Path(vllm.__file__).with_name("entrypoints") / "launchers" / "grpc_server.py"
    parser = FlexibleArgumentParser(
        description=re.search('description="(.*)"', source.read_text())[1]
    )
    parser.add_argument("--host", default="0.0.0.0")
    assert AsyncEngineArgs.add_cli_args(parser).parse_args([]).host == "127.0.0.1"


def test_values_of_every_kind_equal_their_flags(parse, config):
    path = config(
        "model: m\nenable_prefix_caching: false\nenforce-eager: true\nheadless: false\n"
        "disable-chunked-prefill: false\nserved-model-name: [a, b]\nhf-overrides: {a_b: 1}\n"
        "quantization: null\nadditional_config.c_d: false\n"
    )
    flags = ["--model=m", "--no-enable-prefix-caching", "--enforce-eager"]
    flags += ["--enable-chunked-prefill", "--served-model-name", "a", "b"]
    flags += ['--hf-overrides={"a_b": 1}', '--additional-config={"c_d": false}']
    from_file, given = parse("serve", "--config", path), parse("serve", *flags)
    given.model, given.model_tag = given.model_tag, None
    assert vars(from_file) == vars(given)


@pytest.mark.parametrize("key", ["0123", "no", "1_000", "1.50"])
def test_a_key_in_the_file_is_text(parse, config, key):
    assert parse("serve", "m", "--config", config(f"api-key: {key}")).api_key == [key]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("api-key:", "--api-key is empty"),
        ("api-key: []", "--api-key is empty"),
        ("api-key:k", "holds no options"),
        ("config: other.yaml", "names another file"),
        ("enable-prefix-cachng: false", "no such switch"),
    ],
)
def test_what_would_be_ignored_in_the_file_is_refused(parse, config, text, cause):
    with pytest.raises(Refusal, match=cause):
        parse("serve", "m", "--config", config(text))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--config=a.yaml", "--config=b.yaml"], "2 times"),
        (["--config="], "names no file"),
        (["--config=absent.yaml"], "absent.yaml cannot be read"),
        (["--api-key", ""], "--api-key is empty"),
        (["--api-key", "k", "--grpc"], "checks no key"),
        (["--data-parallel-multi-port-external-lb"], "--per-node"),
    ],
)
def test_flags_that_cannot_work_are_refused(parse, words, cause):
    with pytest.raises(Refusal, match=cause):
        parse("serve", "m", *words)


def test_an_abbreviation_of_config_is_an_error(parse, config, capsys):
    with pytest.raises(SystemExit):
        parse("serve", "m", f"--conf={config('seed: 3')}")
    assert "ambiguous option" in capsys.readouterr().err


def test_the_rust_frontend_is_refused(parse, monkeypatch):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    with pytest.raises(Refusal, match="VLLM_USE_RUST_FRONTEND"):
        parse("serve", "m")


def test_an_endpoint_for_events_is_kept_if_the_user_named_it(parse):
    named = parse("serve", "m", "--kv-events-config.endpoint", KVEventsConfig.endpoint)
    assert named.kv_events_config.endpoint == KVEventsConfig.endpoint


def test_a_ray_that_may_ignore_the_token_is_refused(worded_model, monkeypatch):
    version = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: "2.58.2" if name == "ray" else version(name)
    )
    args = EngineArgs(worded_model, distributed_executor_backend="ray")
    with pytest.raises(Refusal, match=r"Ray 2\.58\.2 may ignore RAY_AUTH_TOKEN"):
        args.create_engine_config()
