#!/usr/bin/env python3
"""Install cpu-backend and vLLM into the Python that runs this, without vLLM's GPU packages.

A PyTorch that is already installed stays. Other arguments go to pip, such as `ray` or `-r FILE`.
"""

import argparse
import importlib.metadata
import json
import re
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
# PyTorch and xgrammar ask for this compiler of GPU kernels, and import it only to run one.
TRITON = "triton"
# Only a user's LD_PRELOAD loads it, and it brings a GPU runtime.
INTEL_OPENMP = "intel-openmp"
_EXTRA = re.compile(r""";\s*extra == ["']([\w-]+)["']$""")


def name_of(requirement: str) -> str:
    name = re.split(r"[^\w.-]", requirement, maxsplit=1)[0]
    return re.sub(r"[_.-]+", "-", name).lower()


def is_pytorch(requirement: str) -> bool:
    """PyTorch, or a library that is compiled against one build of it, such as torchvision."""
    return re.fullmatch("torch[a-z]*", name_of(requirement)) is not None


def needed_on_a_cpu(requirements: Sequence[str], extras: Iterable[str] = ()) -> list[str]:
    """vLLM's metadata lists what every device needs, then PyTorch, then the GPU's packages."""
    by_extra: dict[str, list[str]] = {}
    for requirement in requirements:
        extra = _EXTRA.search(requirement)
        by_extra.setdefault(extra[1] if extra else "", []).append(_EXTRA.sub("", requirement))
    always = by_extra.pop("")
    needed = always[: max(i for i, each in enumerate(always) if is_pytorch(each)) + 1]
    for name in extras:
        if name not in by_extra:
            sys.exit(f"error: vLLM has no extra {name}. Choose among {', '.join(by_extra)}.")
        needed += by_extra[name]
    return needed


def beside_pytorch(
    requirements: list[str], installed: importlib.metadata.Distribution
) -> list[str]:
    """Keep this PyTorch. PyPI's torchvision and its kin load only beside PyPI's pinned build."""
    pinned = next(each for each in requirements if name_of(each) == "torch").partition("==")[2]
    if installed.version == pinned and (installed.read_text("INSTALLER") or "").strip() != "conda":
        return requirements
    major, minor = _release(pinned)
    if _release(installed.version) not in ((major, minor), (major, minor - 1)):
        sys.exit(
            f"error: PyTorch {installed.version} is installed, but vLLM needs {pinned} or the "
            "release before. Install that, or run this in a new virtual environment."
        )
    print(f"Keeping PyTorch {installed.version}.", flush=True)
    kin = (name_of(each) for each in requirements if is_pytorch(each))
    if missing := [name for name in kin if _installed(name) is None]:
        print(f"For images, sound and video, add {', '.join(missing)} of that build.", flush=True)
    return [f"torch=={installed.version}", *(each for each in requirements if not is_pytorch(each))]


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


def _installed(name: str) -> importlib.metadata.Distribution | None:
    return next(iter(importlib.metadata.distributions(name=name)), None)


def _pip(*arguments: str | Path) -> None:
    if status := subprocess.run([sys.executable, "-m", "pip", *arguments], check=False).returncode:
        sys.exit(status)


def _resolve(*arguments: str, constraints: Iterable[str] = ()) -> list[dict[str, Any]]:
    """What pip would install."""
    with tempfile.TemporaryDirectory() as folder:
        report, limits = Path(folder, "report.json"), Path(folder, "constraints.txt")
        limits.write_text("\n".join(re.sub(r"\[.*?]", "", each) for each in constraints))
        _pip("install", "--dry-run", "--report", report, "--constraint", limits, *arguments)
        return json.loads(report.read_bytes())["install"]


def _source(package: dict[str, Any]) -> str:
    """The very file that pip has chosen, or the folder or repository that the user has named."""
    origin = package["download_info"]
    if vcs := origin.get("vcs_info"):
        return f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    if package["is_direct"]:
        return str(origin["url"])
    return f"{package['metadata']['name']}=={package['metadata']['version']}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--extra", action="append", default=[], help="one of vLLM's extras, such as audio")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--editable", action="store_true", help="run cpu-backend from this checkout")
    mode("--wheels", type=Path, metavar="FOLDER", help="only fill FOLDER, for an air-gapped host")
    options, more = parser.parse_known_args()
    if options.wheels and any(options.wheels.glob("*.whl")):
        parser.error(f"{options.wheels} holds wheels already. Name a new or empty folder.")

    pins = (ROOT / "requirements" / "vllm.txt").read_text().splitlines()
    vllm = next(line for line in pins if name_of(line) == "vllm")
    (package,) = _resolve("--quiet", "--no-deps", "--ignore-installed", vllm)
    listed = package["metadata"]["requires_dist"]
    wanted = needed_on_a_cpu(listed, options.extra)
    # If something else brings one of the GPU's packages, it gets the version that vLLM asks for.
    limits = [each for each in listed if each not in wanted and not _EXTRA.search(each)]
    if not options.wheels and (torch := _installed("torch")):
        wanted = beside_pytorch(wanted, torch)
    ours = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    wanted += [each for each in ours if name_of(each) not in ("vllm", "torch", INTEL_OPENMP)]

    more += ["--ignore-installed"] if options.wheels else []
    resolved = _resolve(*wanted, *more, constraints=limits)
    sources = [_source(each) for each in resolved if name_of(each["metadata"]["name"]) != TRITON]
    if options.wheels:
        _pip("wheel", "--no-deps", "--wheel-dir", options.wheels, vllm, *sources, ROOT)
    else:
        _pip("install", "--no-deps", vllm, *sources, *["--editable"] * options.editable, ROOT)


if __name__ == "__main__":
    main()
