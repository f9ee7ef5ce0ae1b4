"""Builds the native libraries: the runtime, and the kernels once per instruction set.

setup.py calls `build`. Run this file to rebuild in place; ninja compiles only what changed.
A tuned variant that the compiler cannot compile is left out with a warning.
"""

import argparse
import fcntl
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

SOURCE = Path(__file__).resolve().parent
RUNTIME = "libcpu_backend.so"

# A source file and its own flags.
Unit = tuple[Path, tuple[str, ...]]

# Contraction is off so that only an explicit fma() fuses, and results do not depend on inlining.
FLAGS = ["-std=c++17", "-O2", "-fPIC", "-fopenmp", "-fvisibility=hidden", "-ffp-contract=off"]
FLAGS += ["-fno-math-errno", "-Wall", "-Wextra", "-Wno-psabi", f"-I{SOURCE}"]


@dataclass(frozen=True)
class Variant:
    machine: str  # The start of the target triples that it is for.
    flags: str
    # A variant that differs from this one only in its products shares the other kernels with it.
    base: str | None = None


AVX2 = "-mavx2 -mfma -mf16c -mtune=haswell"
AVX512 = "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mtune=skylake-avx512"
# On ARM and POWER, GCC would hoist loads before it allocates registers, and spill the sums.
IN_ORDER = "-fno-schedule-insns"
VARIANTS = {
    "generic": Variant("", ""),
    "avx2": Variant("x86_64", AVX2),
    "avx_vnni": Variant("x86_64", f"{AVX2} -mavxvnni", "avx2"),
    "avx512": Variant("x86_64", AVX512),
    "avx512_vnni": Variant("x86_64", f"{AVX512} -mavx512vnni", "avx512"),
    "avx512_bf16": Variant("x86_64", f"{AVX512} -mavx512vnni -mavx512bf16", "avx512"),
    "amx": Variant("x86_64", f"{AVX512} -mavx512vnni -mamx-tile -mamx-int8 -mamx-bf16", "avx512"),
    "neon": Variant("aarch64", f"-march=armv8-a {IN_ORDER}"),
    "dotprod": Variant("aarch64", f"-march=armv8.2-a+dotprod {IN_ORDER}", "neon"),
    "i8mm": Variant("aarch64", f"-march=armv8.2-a+dotprod+i8mm+bf16 {IN_ORDER}", "neon"),
    "vsx": Variant("powerpc64le", f"-mcpu=power8 {IN_ORDER}"),
    "vsx3": Variant("powerpc64le", f"-mcpu=power9 {IN_ORDER}"),
    "mma": Variant("powerpc64le", f"-mcpu=power10 {IN_ORDER}", "vsx3"),
}


@dataclass(frozen=True)
class Options:
    flags: Sequence[str] = ()
    tests: bool = False
    variants: Sequence[str] = ()  # None named means all that the compiler can build.
    emulate: bool = False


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

    def object_of(self, unit: Unit) -> Path:
        """Builds that compile a unit in the same way share its object."""
        program = os.path.realpath(self.command[0])
        key = hashlib.sha256(repr((program, self.command[1:], unit)).encode()).hexdigest()[:12]
        return self.objects / f"{unit[0].stem}-{key}.o"

    def compile(self, units: Collection[Unit]) -> list[Path]:
        """Has ninja bring the objects up to date. After an error, it still compiles the others."""
        lines = ["rule compile", " command = $line", " depfile = $out.d"]
        for source, flags in units:
            name = self.object_of((source, flags)).name
            words = [*self.command, *flags, "-MMD", "-MF", f"{name}.d", "-c", source, "-o", name]
            line = shlex.join(map(str, words)).replace("$", "$$")
            lines += [f"build {name}: compile", f" line = {line}"]
        (self.objects / "build.ninja").write_text("\n".join(lines) + "\n")
        jobs = len(os.sched_getaffinity(0))
        command = ["ninja", "--quiet", "-k0", f"-j{jobs}"]
        result = subprocess.run(command, cwd=self.objects, capture_output=True, text=True)
        if result.returncode:
            raise BuildError(result.stdout + result.stderr)
        sys.stderr.write(result.stdout.replace("ninja: no work to do.\n", ""))
        return [self.object_of(unit) for unit in units]

    def link(self, target: Path, inputs: Sequence[Path], *flags: str) -> None:
        # A process that has the old file mapped keeps it.
        draft = target.with_name(f".{target.name}.tmp")
        self.run(*inputs, *flags, "-Wl,-rpath,$ORIGIN", "-o", draft)
        draft.replace(target)


def find_compiler(objects: Path, extra_flags: Sequence[str]) -> Compiler:
    named = shlex.split(os.environ.get("CXX", ""))
    candidates = [named] if named else [["g++"], ["c++"], ["clang++"]]
    command = next((each for each in candidates if shutil.which(each[0])), None)
    if command is None:
        tried = ", ".join(each[0] for each in candidates)
        raise BuildError(
            f"cpu-backend needs a C++17 compiler, but found no {tried}. {INSTALL_HINT}"
        )
    found = shutil.which(command[0]) or command[0]  # ninja runs it from another folder.
    compiler = Compiler([os.path.abspath(found), *command[1:], *FLAGS, *extra_flags], objects)
    probe = objects / "probe.cpp"
    probe.write_text("#include <omp.h>\nint main() { return omp_pause_resource_all({}); }\n")
    try:
        compiler.run(probe, "-o", objects / "probe")
    except BuildError as error:
        raise BuildError(
            f"{command[0]} is not a C++17 compiler with OpenMP 5. {INSTALL_HINT}\n{error}"
        ) from None
    if shutil.which("ninja") is None:
        raise BuildError("cpu-backend is built with ninja. Run `pip install ninja`.")
    return compiler


def includes(source: Path, header: str) -> bool:
    direct = re.findall(r'^#include "(kernels/.+)"', source.read_text(), re.MULTILINE)
    return header in direct or any(includes(SOURCE / each, header) for each in direct)


def sources(folder: str, flags: Sequence[str] = ()) -> list[Unit]:
    return [(source, tuple(flags)) for source in sorted((SOURCE / folder).glob("*.cpp"))]


def kernel_units(name: str, emulate: bool) -> Iterator[Unit]:
    for source, _ in sources("kernels"):
        owner = name if includes(source, "kernels/unit.h") else VARIANTS[name].base or name
        flags = VARIANTS[owner].flags
        if emulate and VARIANTS[owner].machine == "x86_64" and owner != "avx2":
            flags = f"{AVX2} -DCB_EMULATED"
        yield source, (*flags.split(), f'-DCB_SIMD_HEADER="simd/{owner}.h"')


def plan(triple: str, options: Options) -> dict[str, list[Unit]]:
    """What to compile for each file that is linked, the runtime first."""
    parts = {RUNTIME: sources("runtime", ["-DCB_EMULATED"] * options.emulate)}
    if options.emulate:
        # The model is optimized and not instrumented, whatever the kernels are.
        parts[RUNTIME] += sources("emulation", [*AVX2.split(), "-O2", "-fno-sanitize=all"])
    for name, variant in VARIANTS.items():
        wanted = not options.variants or name in (*options.variants, "generic")
        if wanted and triple.startswith(variant.machine):
            parts[library_of(name)] = list(kernel_units(name, options.emulate))
    if options.tests:
        parts["native_tests"] = sources("tests")
    return parts


def library_of(variant: str) -> str:
    return f"libcpu_backend_{variant}.so"


def drop(library: Path, error: BuildError) -> Path:
    """Leaves a note of the reason in the library's place, for `cpu-backend doctor`."""
    reasons = re.findall(r"[eE]rror: (.+)", str(error))
    # A compiler that ran out of memory or disk says nothing about what it can compile.
    if not reasons or re.search("Killed|No space left|out of memory", str(error)):
        raise error
    sys.stderr.write(f"warning: {library.name} is left out, because {error}\n")
    library.unlink(missing_ok=True)
    note = library.with_suffix(".dropped")
    note.write_text(reasons[0])
    return note


def build(output: Path, objects: Path, options: Options | None = None) -> list[Path]:
    """Builds the libraries into `output`, and returns the files that it wrote."""
    options = options or Options()
    # Tests must not pass by leaving a variant out.
    required = VARIANTS if options.tests else ("generic", *options.variants)
    optional = {library_of(name) for name in VARIANTS if name not in required}
    output.mkdir(parents=True, exist_ok=True)
    objects.mkdir(parents=True, exist_ok=True)
    written = []
    with (objects / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        compiler = find_compiler(objects, options.flags)
        parts = plan(compiler.run("-dumpmachine"), options)
        with suppress(BuildError):  # The loop below finds which library an error belongs to.
            compiler.compile(dict.fromkeys(unit for part in parts.values() for unit in part))
        for name, part in parts.items():
            try:
                inputs = compiler.compile(part)
            except BuildError as error:
                if name not in optional:
                    raise
                written.append(drop(output / name, error))
                continue
            needs = ["-ldl"] if name == RUNTIME else [f"-L{output}", "-lcpu_backend"]
            kind = ["-shared", f"-Wl,-soname,{name}"] if name.endswith(".so") else []
            compiler.link(output / name, inputs, *kind, *needs)
            (output / name).with_suffix(".dropped").unlink(missing_ok=True)
            written.append(output / name)
    return written


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=SOURCE.parent / "cpu_backend" / "kernels")
    add("--objects", type=Path, default=SOURCE.parent / "build" / "objects")
    add("--flags", default="", help="more compiler flags")
    add("--tests", action="store_true", help="also build the native tests")
    add("--variants", default="", help="build only generic and these, which must compile: a,b")
    add("--emulate", action="store_true", help="for tests: run all x86 variants on AVX2")
    given = parser.parse_args()
    variants = [name for name in given.variants.split(",") if name]
    if unknown := set(variants) - set(VARIANTS):
        parser.error(f"no variant is named {min(unknown)}. Choose among {', '.join(VARIANTS)}.")
    options = Options(shlex.split(given.flags), given.tests, variants, given.emulate)
    try:
        build(given.output.resolve(), given.objects.resolve(), options)
    except BuildError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
