"""An entry, and its form on disk: one line with the SHA-256 of the rest, which is JSON."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

FORMAT = 1

Key = Mapping[str, Any]
"""All that decides the bytes of an entry's artifacts, as values that JSON can hold."""


class Damaged(Exception):
    """A file of the store is missing, or is not what was written."""


class OtherFormat(Exception):
    """An entry that another version of cpu-backend wrote."""


@dataclass(frozen=True)
class Artifact:
    digest: str
    size: int


@dataclass(frozen=True)
class Entry:
    key: Key
    names: Mapping[str, Artifact]

    @property
    def artifacts(self) -> frozenset[Artifact]:
        return frozenset(self.names.values())


def digest(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()


def is_digest(text: str) -> bool:
    return re.fullmatch("[0-9a-f]{64}", text) is not None


def entry_id(key: Key) -> str:
    """The name of the key's file. Versions that share a store do not overwrite each other."""
    return digest(json.dumps([FORMAT, key], sort_keys=True).encode())


def encode(entry: Entry) -> bytes:
    names = {name: [each.digest, each.size] for name, each in entry.names.items()}
    body = json.dumps({"format": FORMAT, "key": entry.key, "names": names}, indent=1).encode()
    return digest(body).encode() + b"\n" + body


def decode(content: bytes, expected_id: str) -> Entry:
    checksum, _, body = content.partition(b"\n")
    try:
        fields = json.loads(body)
        if fields["format"] != FORMAT:
            raise OtherFormat(f"format {fields['format']!r}")
        names = {name: Artifact(*each) for name, each in fields["names"].items()}
        entry = Entry(dict(fields["key"]), names)
        sound = all(
            is_digest(a.digest) and type(a.size) is int and a.size >= 0 for a in names.values()
        )
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        sound = False
    if not sound or checksum != digest(body).encode() or entry_id(entry.key) != expected_id:
        raise Damaged(f"entry {expected_id[:12]} has been altered")
    return entry
