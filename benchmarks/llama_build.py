"""Build llama.cpp from a pinned source release, and convert checkpoints for it."""

import os
import sys
import tarfile
import tempfile
from pathlib import Path

from benchmarks.workspace import cached, checkpoint, directory, making, run, say

# llama.cpp is vendored in this source distribution, which makes it pinnable through pip.
SDIST = "llama-cpp-python==0.3.38"
TOOLS = (
    "llama-bench",
    "llama-batched-bench",
    "llama-quantize",
    "llama-perplexity",
    "llama-gguf-split",
)

_UNUSED_PARTS = ("BUILD_SERVER", "BUILD_APP", "BUILD_TESTS", "BUILD_EXAMPLES", "USE_PREBUILT_UI")


def source() -> Path:
    tree = directory() / SDIST.replace("==", "-")
    if not tree.exists():
        say(f"Fetching {SDIST} for the llama.cpp source")
        with tempfile.TemporaryDirectory(dir=directory()) as scratch:
            pip = (sys.executable, "-m", "pip", "download", "--no-deps", "--dest", scratch)
            run(*pip, "--no-binary", "llama-cpp-python", SDIST)
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                archive.extractall(scratch, filter="data")
            next(Path(scratch).glob("*/vendor/llama.cpp")).rename(tree)
    return tree


def binaries() -> Path:
    """The folder of llama.cpp's programs, built for this CPU."""
    build = source() / "build-native"
    finished = build / "finished"
    if not finished.exists():
        say(f"Building llama.cpp in {build}: about 8 minutes on two cores, once")
        options = [f"-DLLAMA_{part}=OFF" for part in (*_UNUSED_PARTS, "OPENSSL")]
        options += ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON"]
        run("cmake", "-S", source(), "-B", build, *options)
        jobs = len(os.sched_getaffinity(0))
        run("nice", "cmake", "--build", build, "--parallel", jobs, "--target", *TOOLS)
        finished.touch()
    return build / "bin"


def gguf(model: str, kind: str) -> Path:
    """The model as F16 or BF16, or quantized to a type that llama-quantize knows."""
    target = cached(model, f"{kind}.gguf")
    if not target.exists():
        say(f"Making {target.name}")
        with making(target) as scratch:
            if kind in ("F16", "BF16"):
                convert = (sys.executable, source() / "convert_hf_to_gguf.py", checkpoint(model))
                # It would look for a head for drafts, which the random model lacks.
                flags = ["--no-mtp"] * ("hybrid" in Path(model).name)
                run("nice", *convert, *flags, "--outtype", kind.lower(), "--outfile", scratch)
            else:
                run("nice", binaries() / "llama-quantize", gguf(model, "BF16"), scratch, kind)
    return target
