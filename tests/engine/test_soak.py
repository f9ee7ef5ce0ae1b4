"""A short soak and every kind of bad request, against one server with as few rights as can be."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from benchmarks import soak
from benchmarks.server import Server
from benchmarks.workspace import checkpoint
from tests.engine.support import SMOL, server

NOBODY = 65534


def confined():
    """No root and 64 MB of /dev/shm. It may still read all files, since Python may be root's."""
    user = [f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    user += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    launcher = ["unshare", "--mount", "sh", "-c", mount, "sh", "setpriv", *user]
    works = shutil.which("unshare") and not subprocess.run([*launcher, "true"]).returncode
    return launcher if works else []


@pytest.fixture(scope="module")
def running():
    with tempfile.TemporaryDirectory() as folder:
        model = shutil.copytree(checkpoint(SMOL), Path(folder, "model"))
        env = dict.fromkeys(("HOME", "HF_HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"), folder)
        os.chmod(folder, 0o555)
        flags = [*soak.FLAGS, "--quantization=cpu_int8", f"--served-model-name={SMOL}"]
        env["CPU_BACKEND_CACHE_DIR"] = ""
        with server(str(model), *flags, env=env, launcher=confined()) as started:
            yield Server(int(started.url.rpartition(":")[2]), started.pid, 0)
        assert os.listdir(folder) == ["model"] or (os.geteuid() == 0 and not confined())


def test_it_is_not_root(running):
    if os.geteuid() == 0 and not confined():
        pytest.skip("root cannot be given up here")
    assert psutil.Process(running.pid).uids().effective != 0


def test_bad_requests_fail_alone(running):
    with running.client() as client:
        refused = [soak.outcome(client, SMOL, body, None) for body in soak.REFUSED]
        extreme = [soak.outcome(client, SMOL, body, None) for body in soak.EXTREME]
        # The grammar allows no token that the list allows.
        masked = {"allowed_token_ids": [9], "structured_outputs": {"regex": "yes"}}
        assert soak.outcome(client, SMOL, masked, None) == "refused"
        assert soak.outcome(client, SMOL, {}, None) == "answered"
    assert refused == ["refused"] * len(soak.REFUSED)
    assert set(extreme) <= {"refused", "answered"}


def test_a_short_soak(running):
    report = soak.drive(running, SMOL, 15)
    assert {"answered", "cancelled"} <= report["outcomes"].keys()
    assert report["outcomes"].keys() <= {"answered", "cancelled", "refused"}
    assert report["preemptions"] > 0
    assert "Paris" in report["probe"]
    assert list(report["probes"]) == [report["probe"]]
