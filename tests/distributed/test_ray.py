"""A Ray cluster of two hosts, started by the commands of docs/parallelism.md."""

import json
import secrets
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from benchmarks import network
from tests.distributed.support import assert_all_end
from tests.engine.servers import process, wait_for
from tests.engine.support import Generation, errors, reference_logprobs
from tests.models import small

pytestmark = pytest.mark.full

PROGRAMS = Path(sys.executable).parent
ENV = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_TOKEN": secrets.token_hex(), "no_proxy": "*"}
# Asks the cluster for its nodes, with no token.
STRANGER = """
import os, sys
os.environ["RAY_AUTH_MODE"] = "disabled"
from ray._raylet import GcsClient
print(GcsClient(address=sys.argv[1]).get_all_node_info(timeout=20))
"""
# Runs on the head. It prints an answer, a line once a second request is under way, and its error.
CLIENT = """
import json, sys, time, openai
client = openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="unused", max_retries=0)
while True:
    try:
        model = client.models.list().data[0].id
        break
    except openai.APIConnectionError:
        time.sleep(1)
extra = {"ignore_eos": True, "return_token_ids": True}
(choice,) = client.completions.create(
    model=model, prompt=json.loads(sys.argv[1]), temperature=0, logprobs=0, extra_body=extra
).choices
print(json.dumps([choice.token_ids, choice.logprobs.token_logprobs]), flush=True)
from tests.distributed.support import endless_stream
stream = endless_stream(client, model)
print("streaming", flush=True)
try:
    list(stream)
except openai.APIError:
    print("failed")
"""


def test_two_hosts_serve_a_model_and_stop_when_their_link_is_cut(worded_model, pytestconfig):
    if reason := network.obstacle():
        pytest.skip(reason)
    with network.two_hosts() as (head, other), ExitStack() as stack:

        def start(host, program, *words):
            return stack.enter_context(process(host.command(PROGRAMS / program, *words), ENV))

        nodes = []
        for host, role in ((head, "--head"), (other, f"--address={head.address}:6379")):
            flags = [role, f"--node-ip-address={host.address}", "--num-cpus=1", "--block"]
            flags += ["--include-dashboard=false"] * (host is head)
            nodes.append(start(host, "ray", "start", *flags, "--object-store-memory=100000000"))
            wait_for("Ray runtime started", *nodes[-1])
        stranger = [sys.executable, "-c", STRANGER, f"{head.address}:6379"]
        asked = subprocess.run(other.command("no_proxy=*", *stranger), capture_output=True)
        assert b"AuthenticationError" in asked.stderr, asked
        flags = ["--distributed-executor-backend=ray", "--tensor-parallel-size=2"]
        serving, log = start(head, "vllm", "serve", worded_model, *flags, "--dtype=float32")
        wait_for("Application startup complete", serving, log)
        assert "1 CPU(s) for each rank, on 2 node(s)" in log.read_text()

        family = [p for node, _ in nodes for p in psutil.Process(node.pid).children(True)]
        workers = [p for p in family if "RayWorker" in " ".join(p.cmdline()[:1])]
        assert len(workers) == 2, [p.cmdline()[:2] for p in family]
        processes = [psutil.Process(serving.pid), *psutil.Process(serving.pid).children(True)]
        prompt = small.PROMPTS[-1]
        command = head.command("no_proxy=*", sys.executable, "-c", CLIENT, prompt)
        client = subprocess.Popen(command, stdout=subprocess.PIPE, cwd=pytestconfig.rootpath)
        stack.enter_context(client)
        stack.callback(client.kill)
        generations = [Generation(prompt, *json.loads(client.stdout.readline()))]
        assert client.stdout.readline() == b"streaming\n"
        other.ip("link", "set", network.LINK, "down")
        deadline = time.monotonic() + 30
        assert client.stdout.readline() == b"failed\n", log.read_text()
        assert_all_end([*processes, *workers], deadline)
    assert errors(generations, reference_logprobs(worded_model, generations)).max() < 2e-4
