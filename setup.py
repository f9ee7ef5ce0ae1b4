"""Adds the native libraries to the build. Everything else is in pyproject.toml."""

import runpy
from pathlib import Path

from setuptools import Command, Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel

ROOT = Path(__file__).resolve().parent
PACKAGE = Path("cpu_backend", "kernels")


class BuildNative(Command):
    """Stands in for build_ext: the libraries are loaded by ctypes, not imported."""

    user_options = [("inplace", "i", "build into the source tree")]  # noqa: RUF012
    boolean_options = ["inplace"]  # noqa: RUF012

    def initialize_options(self) -> None:
        self.build_lib = self.build_temp = None
        self.inplace = self.editable_mode = False
        self.built: list[Path] = []

    def finalize_options(self) -> None:
        self.set_undefined_options("build", ("build_lib",) * 2, ("build_temp",) * 2)

    def run(self) -> None:
        native = runpy.run_path(str(ROOT / "csrc" / "build.py"))
        root, objects = Path(self.build_lib).resolve(), Path(self.build_temp).resolve()
        if self.inplace or self.editable_mode:
            root, objects = ROOT, ROOT / "build" / "objects"  # Shared with csrc/build.py.
        try:
            self.built = native["build"](root / PACKAGE, objects)
        except native["BuildError"] as error:
            raise SystemExit(f"error: {error}") from None

    def get_outputs(self) -> list[str]:
        return [str(path) for path in self.built]

    def get_source_files(self) -> list[str]:
        return []  # MANIFEST.in lists them.


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    distclass=NativeDistribution,
    cmdclass={"build_ext": BuildNative, "bdist_wheel": AnyPythonWheel},
)
