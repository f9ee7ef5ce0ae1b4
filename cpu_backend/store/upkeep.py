"""What the store holds, and what to remove from it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from cpu_backend.store.entry import Artifact, Damaged, Entry, OtherFormat, decode
from cpu_backend.store.folder import Folder, is_locked, open_plain, own_files


@dataclass(frozen=True)
class Record:
    """An entry's file. One with neither `entry` nor `damage` is of another format."""

    id: str
    size: int
    last_used: float
    in_use: bool
    entry: Entry | None = None
    damage: str | None = None

    @property
    def artifacts(self) -> frozenset[Artifact]:
        return self.entry.artifacts if self.entry else frozenset()


@dataclass(frozen=True)
class Survey:
    records: Sequence[Record]  # The most recently used first.
    artifacts: Mapping[str, int]  # Sizes, by digest.
    drafts: Mapping[str, int]

    @property
    def size(self) -> int:
        entries = sum(record.size for record in self.records)
        return entries + sum(self.artifacts.values()) + sum(self.drafts.values())


def survey(folder: Folder) -> Survey:
    if not folder.exists():
        return Survey((), {}, {})
    records = []
    for name, status in own_files(folder.entries).items():
        in_use, entry, damage = False, None, None
        try:
            in_use = is_locked(folder.entries / name)
            with open_plain(folder.entries / name) as file:
                entry = decode(file.read(), name)
        except FileNotFoundError:
            continue
        except OtherFormat:
            pass
        except (Damaged, OSError) as error:
            damage = str(error)
        records.append(Record(name, status.st_size, status.st_mtime, in_use, entry, damage))
    artifacts, drafts = (
        {name: status.st_size for name, status in own_files(each).items()}
        for each in (folder.artifacts, folder.drafts)
    )
    return Survey(sorted(records, key=lambda record: -record.last_used), artifacts, drafts)


def survivors(
    found: Survey, cap: int, unwanted: Collection[str] = (), incoming: Collection[Artifact] = ()
) -> Survey:
    """What stays: entries in use, then the most recent ones that leave room for `incoming`."""
    kept = [record for record in found.records if record.in_use]
    needed = set(incoming).union(*(record.artifacts for record in kept))
    for record in found.records:
        if record.in_use or record.entry is None or record.id in unwanted:
            continue
        artifacts = needed | record.artifacts
        entries = sum(each.size for each in (*kept, record))
        if entries + sum(artifact.size for artifact in artifacts) > cap:
            break
        kept.append(record)
        needed = artifacts
    digests = {artifact.digest for artifact in needed}
    return Survey(kept, {name: n for name, n in found.artifacts.items() if name in digests}, {})


def prune(
    folder: Folder,
    cap: int,
    unwanted: Collection[str] = (),
    incoming: Collection[Artifact] = (),
    wait: bool = True,
) -> tuple[Survey, Survey]:
    """Removes all but the survivors. Returns the store as it was, and as it is."""
    if not folder.exists():
        return survey(folder), survey(folder)
    with folder.lock(exclusive=True, wait=wait):
        before = survey(folder)
        after = survivors(before, cap, unwanted, incoming)
        for path in (
            *(folder.entries / each.id for each in before.records if each not in after.records),
            *(folder.artifacts / name for name in before.artifacts if name not in after.artifacts),
            *(folder.drafts / name for name in before.drafts),
            *(folder.digests / name for name in own_files(folder.digests) if not cap),
        ):
            path.unlink(missing_ok=True)
    return before, after
