"""scripts/environment.sh with the real pip, on a project whose one dependency is tiny."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "scripts" / "environment.sh"
PROVIDE = "provide demo 'the demo' -m pip install -r requirements/vllm.txt"

pytestmark = pytest.mark.full


@pytest.fixture
def project(tmp_path: Path) -> Path:
    root = tmp_path / "a project"
    for folder in ("scripts", "requirements"):
        (root / folder).mkdir(parents=True)
    shutil.copy(SCRIPT, root / "scripts")
    for name in ("pyproject.toml", "setup.py"):
        (root / name).touch()
    (root / "requirements" / "vllm.txt").write_text("demo==2\n")
    with zipfile.ZipFile(root / "demo-2-py3-none-any.whl", "w") as wheel:
        wheel.writestr("demo.py", "")
        wheel.writestr("demo-2.dist-info/METADATA", "Metadata-Version: 2.1\nName: demo\nVersion: 2")
        wheel.writestr("demo-2.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("demo-2.dist-info/RECORD", "")
    return root


def shell(project: Path, command: str) -> subprocess.CompletedProcess[str]:
    environment = {
        "PATH": os.environ["PATH"],
        "PYTHON": sys.executable,
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": ".",
    }
    script = ["bash", "-euo", "pipefail", "-c", f"source scripts/environment.sh; {command}"]
    return subprocess.run(
        script, cwd=project, env=environment, capture_output=True, text=True, check=False
    )


def test_installs_once_and_mends_an_interrupted_install(project):
    assert "Installing the demo" in shell(project, PROVIDE).stderr
    again = shell(project, PROVIDE)
    assert (again.returncode, again.stderr) == (0, "")

    (packages,) = project.glob(".venvs/demo/lib/python*/site-packages")
    for unwritten in ("demo.py", "demo-2.dist-info/INSTALLER", "../../../installed"):
        (packages / unwritten).unlink()
    assert shell(project, PROVIDE).returncode == 0
    assert (packages / "demo.py").exists()


def test_a_failed_install_is_not_remembered_as_done(project):
    (project / "demo-2-py3-none-any.whl").unlink()
    for _ in range(2):
        done = shell(project, PROVIDE)
        assert done.returncode != 0
        assert "No matching distribution" in done.stderr
