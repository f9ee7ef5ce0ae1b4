"""The problems that `doctor` and `plan` report, before they know a model."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from cpu_backend.errors import Refusal
from cpu_backend.host import checks, queues, settings
from cpu_backend.host.diagnosis import diagnose
from cpu_backend.host.installed import DIRECTORY, Installed, read_installed
from cpu_backend.host.isa import Variant, select_variant
from cpu_backend.host.machine import Machine
from cpu_backend.host.units import format_bytes
from cpu_backend.store.folder import Folder


@dataclass(frozen=True)
class Findings:
    variant: Variant
    installed: Installed | None
    """None for another machine."""
    obstacles: list[str]
    """With any of these, no server starts."""
    drawbacks: list[str]

    @property
    def problems(self) -> list[str]:
        return [*self.obstacles, *self.drawbacks]


def examine(machine: Machine, is_here: bool, ranks: int = 1) -> Findings:
    variant = select_variant(machine, settings.requested_isa())
    obstacles = checks.obstacles(machine, os.environ, ranks, is_here)
    drawbacks = diagnose(machine, variant, os.environ, ranks)
    if not is_here:
        return Findings(variant, None, obstacles, drawbacks)
    installed = read_installed(DIRECTORY, machine)
    installed.check_requested(settings.requested_isa())
    (drawbacks if installed.works else obstacles).extend(installed.problems(variant))
    drawbacks += [*_store_problems(), *_preload_problems()]
    if (free := queues.bytes_free()) < (needed := queues.bytes_needed(max(ranks, 2))):
        (drawbacks if ranks == 1 else obstacles).append(
            f"{queues.FOLDER} has {format_bytes(free)} free: enough for one rank, but "
            f"{max(ranks, 2)} need {format_bytes(needed)}. Enlarge it (docker run --shm-size)."
        )
    return Findings(installed.in_use(variant), installed, obstacles, drawbacks)


def _store_problems() -> Iterator[str]:
    folder = Folder(settings.cache_dir())
    try:
        if settings.cache_size():
            folder.require_writable()
    except Refusal:  # It is among the obstacles.
        pass
    except OSError as error:
        yield (
            f"The store in {folder.path} can take nothing new, so each start packs the weights "
            f"again: {error}. Name another folder in {settings.CACHE_DIR}."
        )


def _preload_problems() -> Iterator[str]:
    for library in re.split(r"[:\s]+", os.environ.get(settings.PRELOAD, "")):
        if "/" in library and "$" not in library and not Path(library).is_file():
            yield f"{settings.PRELOAD} names {library}, which does not exist. Correct or drop it."
