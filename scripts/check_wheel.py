"""Fails unless a wheel holds every kernel variant of this architecture, and its kernels load."""

import ctypes
import platform
import runpy
import sys
import tempfile
import zipfile
from pathlib import Path

BUILD = runpy.run_path(str(Path(__file__).parents[1] / "csrc" / "build.py"))


def main(wheel: str) -> None:
    machine = platform.machine().replace("ppc64le", "powerpc64le")
    variants = [
        name for name, each in BUILD["VARIANTS"].items() if machine.startswith(each.machine)
    ]
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
        kernels = Path(folder, "cpu_backend", "kernels")
        if missing := [
            name for name in variants if not (kernels / BUILD["library_of"](name)).exists()
        ]:
            sys.exit(f"{wheel} lacks the variants {', '.join(missing)}. Use a newer compiler.")
        runtime = ctypes.CDLL(str(kernels / BUILD["RUNTIME"]))
        runtime.cb_variants.restype = runtime.cb_self_check.restype = ctypes.c_char_p
        for name in runtime.cb_variants().split():
            if fault := runtime.cb_self_check(name):
                sys.exit(f"The {name.decode()} kernels of {wheel} fail: {fault.decode()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
