"""scripts/install.py on vLLM's real metadata, and with the real pip on tiny packages."""

import importlib.metadata
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "scripts" / "install.py"
installer = runpy.run_path(str(SCRIPT))
VLLM = ["grammar", "torch==2.14.0", "torchvision==1", "ffi==1", "gpu-kernels[cu13]==1"]
PACKAGES = [
    ("vllm", "1", [*VLLM, 'sound; extra == "audio"']),
    ("grammar", "1", ["ffi", "torch", "triton"]),
    ("torch", "2.14.0", ["triton"]),
    ("ffi", "2", []),
    *((name, "1", []) for name in ("ffi", "triton", "torchvision", "gpu_kernels", "sound", "own")),
]
BACKEND = """
import shutil
def build_wheel(folder, *_, **__):
    return shutil.copy("project-1-py3-none-any.whl", folder).rpartition("/")[2]
"""
PROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
[project]
name = "project"
version = "1"
dependencies = ["vllm", "torch", "own"]
"""


def test_vllms_metadata_still_lists_the_gpus_packages_last():
    listed = importlib.metadata.requires("vllm")
    names = set(map(installer["name_of"], installer["needed_on_a_cpu"](listed)))
    assert {"transformers", "xgrammar", "numba", "torch", "torchvision"} <= names
    left_out = {installer["name_of"](each) for each in listed if "extra ==" not in each} - names
    assert "flashinfer-python" in left_out and len(left_out) < 15
    assert not [name for name in names if re.search("^(py)?nv|cuda|kernels|triton|flash", name)]


def write_wheel(folder, name, version, requirements=()):
    metadata = [f"Name: {name}", f"Version: {version}", "Provides-Extra: audio"]
    metadata = ["Metadata-Version: 2.1", *metadata, *(f"Requires-Dist: {r}" for r in requirements)]
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        info = f"{name}-{version}.dist-info"
        wheel.writestr(f"{info}/METADATA", "\n".join(metadata))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", "")
    return path


class Environment:
    def __init__(self, root):
        self.root, self.index = root / "a project", root / "index"
        for folder in (self.root / "scripts", self.root / "requirements", self.index):
            folder.mkdir(parents=True)
        shutil.copy(SCRIPT, self.root / "scripts")
        (self.root / "requirements" / "vllm.txt").write_text("# A pin.\nvllm==1\n")
        (self.root / "pyproject.toml").write_text(PROJECT)
        (self.root / "backend.py").write_text(BACKEND)
        write_wheel(self.root, "project", "1", ["vllm"])
        for package in PACKAGES:
            write_wheel(self.index, *package)
        venv.create(root / "venv", with_pip=True)
        self._python = root / "venv" / "bin" / "python"

    def run(self, *arguments):
        env = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": self.index}
        return subprocess.run([self._python, *arguments], env=env, capture_output=True, text=True)

    def install(self, *arguments):
        return self.run(self.root / "scripts" / "install.py", *arguments)

    def packages(self):
        listed = json.loads(self.run("-m", "pip", "list", "--format=json").stdout)
        return {p["name"]: p["version"] for p in listed if p["name"] not in ("pip", "setuptools")}


SERVING = dict.fromkeys(("ffi", "grammar", "own", "project", "vllm"), "1")
PYPI_PYTORCH = {"torch": "2.14.0", "torchvision": "1"}


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


@pytest.mark.full
def test_only_what_serving_needs_is_installed(environment):
    assert (done := environment.install()).returncode == 0, done.stderr
    assert environment.packages() == SERVING | PYPI_PYTORCH
    assert "no extra video. Choose among audio" in environment.install("--extra=video").stderr
    environment.install("--extra", "audio", write_wheel(environment.root, "more", "1"))
    assert environment.packages() == SERVING | PYPI_PYTORCH | {"sound": "1", "more": "1"}


@pytest.mark.full
@pytest.mark.parametrize(("version", "serves"), [("2.14.0+cpu", 1), ("2.13.1", 1), ("2.9.0", 0)])
def test_a_pytorch_that_is_there_stays(environment, version, serves):
    environment.run("-m", "pip", "install", write_wheel(environment.root, "torch", version))
    done = environment.install()
    assert environment.packages() == (SERVING if serves else {}) | {"torch": version}
    assert ("add torchvision of that build" if serves else "vLLM needs 2.14.0") in (
        done.stdout + done.stderr
    )


@pytest.mark.full
def test_a_folder_of_wheels_installs_with_no_index(environment, tmp_path):
    assert environment.install("--wheels", tmp_path / "wheels").returncode == 0
    assert environment.packages() == {}
    assert "holds wheels already" in environment.install("--wheels", tmp_path / "wheels").stderr
    shutil.rmtree(environment.index)
    environment.run("-m", "pip", "install", "--no-deps", *tmp_path.glob("wheels/*.whl"))
    assert environment.packages() == SERVING | PYPI_PYTORCH


def test_help_needs_nothing_installed():
    done = subprocess.run([sys.executable, "-IS", SCRIPT, "-h"], capture_output=True, text=True)
    assert "--wheels FOLDER" in done.stdout
