"""Builds the native libraries: the runtime, and the kernels once per instruction set.

setup.py calls `build`. Run this file to rebuild in place; only what changed is compiled.
"""

import argparse
import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

SOURCE = Path(__file__).resolve().parent
RUNTIME = "libcpu_backend.so"

# Contraction is off so that only an explicit fma() fuses, and results do not depend on inlining.
FLAGS = ["-std=c++17", "-O2", "-fPIC", "-fopenmp", "-fvisibility=hidden", "-ffp-contract=off"]
FLAGS += ["-fno-math-errno", "-Wall", "-Wextra", "-Wno-psabi", f"-I{SOURCE}"]

# Variant: the start of the target triples that it is for, and its flags.
VARIANTS = {
    "generic": ("", []),
    "avx2": ("x86_64", ["-mavx2", "-mfma", "-mf16c", "-mtune=haswell"]),
}

INSTALL_HINT = (
    "Install one with OpenMP (Debian, Ubuntu: apt-get install g++; Fedora, RHEL: dnf install "
    "gcc-c++), or name yours in CXX, and install again."
)


class BuildError(Exception):
    """The libraries cannot be built; the message says why."""


@dataclass(frozen=True)
class Compiler:
    command: Sequence[str]
    objects: Path

    def run(self, *arguments: object) -> str:
        command = [*self.command, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            raise BuildError(f"{shlex.join(command)} failed:\n{result.stderr}")
        sys.stderr.write(result.stderr)
        return result.stdout

    def compile(self, source: Path, flags: Sequence[str]) -> Path:
        key = hashlib.sha256(repr((self.command, flags, source)).encode()).hexdigest()[:12]
        target = self.objects / f"{source.stem}-{key}.o"
        listing = target.with_suffix(".d")
        if not listing.exists() or is_stale(target, dependencies(listing)):
            started = time.time()
            self.run(*flags, "-MMD", "-MF", listing, "-c", source, "-o", target)
            os.utime(target, (started, started))  # An edit made meanwhile is not in it.
        return target

    def link(self, target: Path, inputs: Sequence[Path], *flags: str) -> None:
        # A process that has the old file mapped keeps it.
        draft = target.with_name(f".{target.name}.tmp")
        self.run(*inputs, *flags, "-Wl,-rpath,$ORIGIN", "-o", draft)
        draft.replace(target)


def dependencies(listing: Path) -> list[Path]:
    return [Path(word) for word in shlex.split(listing.read_text().replace("\\\n", " "))[1:]]


def is_stale(target: Path, inputs: Sequence[Path]) -> bool:
    if not target.exists():
        return True
    built = target.stat().st_mtime_ns
    return any(not path.exists() or path.stat().st_mtime_ns > built for path in inputs)


def find_compiler(objects: Path, extra_flags: Sequence[str]) -> Compiler:
    named = shlex.split(os.environ.get("CXX", ""))
    candidates = [named] if named else [["g++"], ["c++"], ["clang++"]]
    command = next((each for each in candidates if shutil.which(each[0])), None)
    if command is None:
        tried = ", ".join(each[0] for each in candidates)
        raise BuildError(
            f"cpu-backend needs a C++17 compiler, but found no {tried}. {INSTALL_HINT}"
        )
    compiler = Compiler([*command, *FLAGS, *extra_flags], objects)
    probe = objects / "probe.cpp"
    probe.write_text("#include <omp.h>\nint main() { return omp_pause_resource_all({}); }\n")
    try:
        compiler.run(probe, "-o", objects / "probe")
    except BuildError as error:
        raise BuildError(
            f"{command[0]} is not a C++17 compiler with OpenMP 5. {INSTALL_HINT}\n{error}"
        ) from None
    return compiler


def build(
    output: Path,
    objects: Path,
    extra_flags: Sequence[str] = (),
    with_tests: bool = False,
    only: Sequence[str] = (),
) -> list[Path]:
    """Builds the libraries into `output`, and returns their paths."""
    output.mkdir(parents=True, exist_ok=True)
    objects.mkdir(parents=True, exist_ok=True)
    cpus = len(os.sched_getaffinity(0))
    with (objects / "lock").open("w") as lock, ThreadPoolExecutor(cpus) as pool:
        fcntl.flock(lock, fcntl.LOCK_EX)
        compiler = find_compiler(objects, extra_flags)
        triple = compiler.run("-dumpmachine")
        parts: dict[str, tuple[str, list[str]]] = {RUNTIME: ("runtime", [])}
        for name, (machine, flags) in VARIANTS.items():
            if triple.startswith(machine) and (not only or name in (*only, "generic")):
                header = f'-DCB_SIMD_HEADER="simd/{name}.h"'
                parts[f"libcpu_backend_{name}.so"] = ("kernels", [*flags, header])
        if with_tests:
            parts["native_tests"] = ("tests", [])
        jobs = {
            name: [
                pool.submit(compiler.compile, source, flags)
                for source in sorted((SOURCE / folder).glob("*.cpp"))
            ]
            for name, (folder, flags) in parts.items()
        }
        for name, futures in jobs.items():
            inputs = [future.result() for future in futures]
            needs = ["-ldl"] if name == RUNTIME else [f"-L{output}", "-lcpu_backend"]
            kind = ["-shared", f"-Wl,-soname,{name}"] if name.endswith(".so") else []
            compiler.link(output / name, inputs, *kind, *needs)
    return [output / name for name in parts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=SOURCE.parent / "cpu_backend" / "kernels")
    parser.add_argument("--flags", default="", help="more compiler flags")
    parser.add_argument("--tests", action="store_true", help="also build the native tests")
    parser.add_argument("--variants", default="", help="build only generic and these: a,b")
    arguments = parser.parse_args()
    only = [name for name in arguments.variants.split(",") if name]
    if unknown := set(only) - set(VARIANTS):
        parser.error(f"no variant is named {min(unknown)}. Choose among {', '.join(VARIANTS)}.")
    flags = shlex.split(arguments.flags)
    objects = SOURCE.parent / "build" / "objects"
    try:
        build(arguments.output.resolve(), objects, flags, arguments.tests, only)
    except BuildError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
