"""The files in deploy/, each under its own tool, and the recipes of docs/deploying.md."""

import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from cpu_backend.plugin.command import read_flags
from tests.engine.servers import process, server

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"


def test_the_manifest_fits_the_schema_and_vllm_takes_its_flags():
    documents = list(yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()))
    for document in documents:
        kubernetes_validate.validate(document, kubernetes_validate.latest_version(), strict=True)
    (container,) = documents[0]["spec"]["template"]["spec"]["containers"]
    assert read_flags(container["args"]).options["shutdown_timeout"] == 60
    container["livenesProbe"] = container.pop("livenessProbe")
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(
            documents[0], kubernetes_validate.latest_version(), strict=True
        )


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_unit(tmp_path):
    text = (DEPLOY / "cpu-backend.service").read_text()
    unit = tmp_path / "cpu-backend.service"
    unit.write_text(text.replace("/opt/cpu-backend/bin", str(Path(sys.executable).parent)))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0 and unit.name not in done.stderr, done.stderr


def test_vllm_takes_the_units_config_file():
    assert read_flags(["--config", str(DEPLOY / "server.yaml")]).options["shutdown_timeout"] == 60


def test_the_image_and_the_docs_pin_pytorch_as_vllm_does():
    for file in (DEPLOY / "Containerfile", ROOT / "docs" / "deploying.md"):
        pins = re.findall(r"torch\w*==[\d.]+", file.read_text())
        assert len(pins) == 3 and set(pins) <= set(importlib.metadata.requires("vllm"))


def blocks(heading):
    """The code in that section of the page."""
    section = (ROOT / "docs" / "deploying.md").read_text().partition(f"# {heading}\n")[2]
    return re.findall(r"```\w+\n(.*?)```", section.partition("\n##")[0], re.DOTALL)


def run_recipe(heading, tmp_path):
    """Starts the section's server, on a free port, and returns what its program prints."""
    command, program = blocks(heading)
    _, _, model, *flags = command.replace("\\\n", "").split()
    with server(model, *flags) as running:
        script = tmp_path / "recipe.py"
        script.write_text(program.replace("http://127.0.0.1:8000", running.url))
        with process([sys.executable, script], {"NO_PROXY": "*"}) as (child, log):
            assert child.wait(600) == 0, log.read_text()
            return log.read_text()


@pytest.mark.full
def test_the_recipe_for_tool_calls(tmp_path):
    name, arguments = run_recipe("Tool calls", tmp_path).split(maxsplit=1)
    assert name == "get_weather" and json.loads(arguments) == {"city": "Paris"}


@pytest.mark.full
def test_the_recipe_for_retrieval(tmp_path):
    assert run_recipe("Retrieval", tmp_path).split() == ["2", "384"]


@pytest.mark.full
def test_the_recipe_for_batch_jobs(tmp_path):
    (commands,) = blocks("Batch jobs")
    script = f'cd "$1"; PATH="$2:$PATH"\n{commands}'
    shell = ["bash", "-ec", script, "-", tmp_path, Path(sys.executable).parent]
    with process(shell) as (child, log):
        assert child.wait(600) == 0, log.read_text()
    answers = [json.loads(line) for line in (tmp_path / "answers.jsonl").read_text().splitlines()]
    texts = {a["custom_id"]: a["response"]["body"]["choices"][0]["message"] for a in answers}
    assert "Paris" in texts["1"]["content"] and "Rome" in texts["2"]["content"]
