"""Forgiving reads of /proc and /sys, where any file may be absent, empty or forbidden."""

import re
from dataclasses import dataclass
from pathlib import Path

from cpu_backend.host.idlist import parse_ids, parse_mask

_COUNTER = re.compile(r"^(?:Node \d+ +)?([\w()]+):? +([0-9]{1,20})( kB)?\s*$", re.MULTILINE)


@dataclass(frozen=True)
class Sysroot:
    """The directory that holds `proc/` and `sys/`. Each reader gives nothing for a bad file."""

    path: Path

    def text(self, name: str, limit: int = -1) -> str:
        try:
            with self._resolve(name).open(errors="replace") as file:
                return file.read(limit).strip("\0 \t\n")
        except (OSError, ValueError):  # A name that was read from a file may hold a NUL.
            return ""

    def number(self, name: str) -> int | None:
        return number_in(self.text(name))

    def ids(self, *names: str) -> frozenset[int]:
        """The ids in the first of these list files that has any."""
        return next(filter(None, (ids_in(self.text(name)) for name in names)), frozenset())

    def mask(self, *names: str) -> frozenset[int]:
        """The ids in the first of these bitmap files that has any."""
        for name in names:
            try:
                if ids := parse_mask(self.text(name)):
                    return frozenset(ids)
            except ValueError:
                continue
        return frozenset()

    def counters(self, name: str) -> dict[str, int]:
        """A table such as meminfo or memory.stat, with sizes in bytes."""
        rows = _COUNTER.findall(self.text(name).expandtabs())
        return {key: int(value) * (1024 if unit else 1) for key, value, unit in rows}

    def numbered(self, directory: str, prefix: str) -> list[int]:
        """N for every entry named `prefixN`, in order."""
        try:
            names = [entry.name for entry in self._resolve(directory).iterdir()]
        except OSError:
            return []
        matches = (re.fullmatch(rf"{prefix}([0-9]+)", name) for name in names)
        return sorted(int(match[1]) for match in matches if match)

    def folders(self, directory: str) -> list[str]:
        try:
            return sorted(each.name for each in self._resolve(directory).iterdir() if each.is_dir())
        except (OSError, ValueError):
            return []

    def is_dir(self, name: str) -> bool:
        try:
            return self._resolve(name).is_dir()
        except OSError:
            return False

    def _resolve(self, name: str) -> Path:
        return self.path / name.lstrip("/")


def number_in(text: str) -> int | None:
    """None for anything but a count that a kernel could have printed."""
    return int(text) if re.fullmatch("[0-9]{1,20}", text) else None


def ids_in(text: str) -> frozenset[int]:
    """The ids of a kernel list, or none if it is damaged."""
    try:
        return frozenset(parse_ids(text))
    except ValueError:
        return frozenset()
