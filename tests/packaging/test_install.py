"""Installs as a user would, into a new environment that borrows only the dependencies."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import openai
import psutil
import pytest

from tests.engine.servers import server

ROOT = Path(__file__).resolve().parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")


def run(*command: str | Path, cwd: Path | None = None) -> str:
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path: Path) -> Path:
    """A repository of the checkout's files as they are now, with nothing built."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    copy = tmp_path / "source"
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listing.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Snapshot"]):
        run("git", *identity, *step, cwd=copy)
    return copy


@pytest.fixture
def python(tmp_path: Path) -> Path:
    """A path named in a .pth file is not searched for more, so an editable install stays unseen."""
    prefix = tmp_path / "environment"
    venv.create(prefix, symlinks=True)
    (packages,) = prefix.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return prefix / "bin" / "python"


def wheel_from_sdist(source: Path) -> str:
    dist = source.with_name("dist")
    build = f"import setuptools.build_meta as backend; backend.build_sdist({str(dist)!r})"
    run(sys.executable, "-c", build, cwd=source)
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "-w", dist, *dist.glob("*.tar.gz"))
    wheel = next(dist.glob("*.whl"))
    run(sys.executable, source / "scripts" / "check_wheel.py", wheel)
    return str(wheel)


def git_url(source: Path) -> str:
    return f"git+{source.as_uri()}"


@pytest.mark.full
@pytest.mark.parametrize("package", [wheel_from_sdist, git_url])
def test_serves_without_the_source_or_a_compiler(package, source, python, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", package(source))
    shutil.rmtree(source)
    assert '"isa"' in run(python.with_name("cpu-backend"), "doctor", "--json")

    with server(MODEL, env={"PATH": str(python.parent)}, launcher=[str(python)]) as running:
        reply = openai.OpenAI(base_url=f"{running.url}/v1", api_key="none").chat.completions.create(
            model=MODEL,
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            temperature=0,
            max_tokens=16,
        )
        libraries = {
            Path(mapping.path)
            for process in psutil.Process(running.pid).children(recursive=True)
            for mapping in process.memory_maps()
            if "libcpu_backend" in mapping.path
        }
    assert "Paris" in reply.choices[0].message.content
    assert libraries
    assert all(library.is_relative_to(python.parents[1]) for library in libraries)


def test_install_without_a_compiler_names_the_cure(source, python):
    environment = {name: value for name, value in os.environ.items() if name != "CXX"}
    done = subprocess.run(
        [python, "-m", "pip", "install", *OFFLINE, source],
        env=environment | {"PATH": str(python.parent)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode != 0
    assert "needs a C++17 compiler" in done.stderr
    assert "apt-get install g++" in done.stderr
    assert "Traceback" not in done.stderr
