"""Saving and loading, and every fault that can come between."""

import gc
import hashlib
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

from cpu_backend.store import Damaged, Store, entry, upkeep
from tests.store.faults import DAMAGE, files, make_newer, overwrite, read_only, writes_fail_beyond

KEY = {"kind": "weights", "model": "example"}
BIG = random.Random(0).randbytes(1 << 20)
CONTENTS = {"a [1024, 1024]": BIG, "b [1024, 1024]": BIG, "c [5]": b"small"}
FIXTURE = Path(__file__).with_name("format1")
FIXTURE_CONTENTS = {"norm float32[2]": b"abcdefgh", "tied float32[2]": b"abcdefgh", "b": b"xyz"}

WRITER = """
import os, random, signal, sys
from pathlib import Path
from cpu_backend.store import Store

if sys.argv[2] == "killed":  # With a draft complete, and two artifacts installed before it.
    link, links = os.link, iter([1, 1])
    os.link = lambda *paths: link(*paths) if next(links, 0) else os.kill(os.getpid(), 9)
contents = {str(n): random.Random(n).randbytes(1 << 20) for n in range(8)}
print(flush=True)
input()
lease = Store(Path(sys.argv[1]), 1 << 30).save({}, contents)
print(len(lease.names), flush=True)
sys.stdin.read()
"""
WRITTEN = {str(n): random.Random(n).randbytes(1 << 20) for n in range(8)}


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path, 1 << 30)


def read(lease):
    lease.close()
    return {name: bytes(file.buffer) for name, file in lease.names.items()}


def writer(root, fate="lives"):
    command = [sys.executable, "-c", WRITER, str(root), fate]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)


def test_equal_artifacts_are_stored_once_under_their_sha256(store, tmp_path):
    assert store.load(KEY) is None
    assert read(store.save(KEY, dict(CONTENTS))) == CONTENTS
    store.save({"model": "other"}, {"z": BIG}).close()
    expected = [hashlib.sha256(content).hexdigest() for content in (BIG, b"small")]
    assert [path.name for path in files(tmp_path, "artifacts")] == expected
    assert read(store.load(KEY)) == CONTENTS
    assert store.load(KEY | {"model": "third"}) is None


def test_the_first_format_is_read_and_written_as_it_was(store, tmp_path):
    store.save(KEY, dict(FIXTURE_CONTENTS)).close()
    for kind in ("entries", "artifacts"):
        ours, kept = ({p.name: p.read_bytes() for p in files(r, kind)} for r in (tmp_path, FIXTURE))
        assert ours == kept
    copy = shutil.copytree(FIXTURE, tmp_path / "copy")
    assert read(Store(copy, 0).load(KEY)) == FIXTURE_CONTENTS


def test_the_format_version_is_part_of_the_key(store, monkeypatch):
    store.save(KEY, dict(CONTENTS)).close()
    monkeypatch.setattr(entry, "FORMAT", entry.FORMAT + 1)
    assert store.load(KEY) is None


def test_an_entry_of_a_newer_format_misses_and_is_rebuilt(store, tmp_path):
    store.save(KEY, dict(CONTENTS)).close()
    make_newer(files(tmp_path, "entries")[0])
    assert store.load(KEY) is None
    assert store.verify() == {}
    store.save(KEY, dict(CONTENTS)).close()
    assert read(store.load(KEY)) == CONTENTS


@pytest.mark.parametrize("fault", DAMAGE)
def test_damage_is_found_and_mended(store, tmp_path, fault):
    store.save(KEY, dict(CONTENTS)).close()
    DAMAGE[fault](tmp_path)
    assert list(store.verify()) == [entry.entry_id(KEY)]
    with pytest.raises(Damaged):
        store.load(KEY)
    store.save(KEY, dict(CONTENTS)).close()
    assert read(store.load(KEY)) == CONTENTS


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b"\x80\x04K\x01.",
        b"[" * 100_000,
        b'{"format": 1, "key": {}, "names": {"a": ["../lock", 0]}}',
        b'{"format": 1, "key": {"of": "another"}, "names": {}}',
    ],
    ids=["empty", "a list", "a pickle", "deep", "a path", "another key"],
)
def test_nonsense_with_a_right_checksum_is_damage(store, tmp_path, body):
    store.save({}, {"a": b"1"}).close()
    overwrite(files(tmp_path, "entries")[0], entry.digest(body).encode() + b"\n" + body)
    with pytest.raises(Damaged):
        store.load({})


def test_a_kill_in_mid_write_leaves_no_entry(store, tmp_path):
    with writer(tmp_path, "killed") as process:
        process.communicate(b"\n", timeout=60)
    assert process.returncode == -signal.SIGKILL
    assert files(tmp_path, "drafts") and not files(tmp_path, "entries")
    assert store.load({}) is None
    store.save({}, dict(WRITTEN)).close()
    assert read(store.load({})) == WRITTEN
    assert not files(tmp_path, "drafts")


def test_writers_at_once_end_up_sharing_one_copy(store, tmp_path):
    with writer(tmp_path) as first, writer(tmp_path) as second, writer(tmp_path) as third:
        writers = (first, second, third)
        assert [each.stdout.readline() for each in writers] == [b"\n"] * 3
        for each in writers:
            each.stdin.write(b"\n")
        assert [each.stdout.readline() for each in writers] == [b"8\n"] * 3
        maps = [m for each in writers for m in psutil.Process(each.pid).memory_maps()]
        ours = [m for m in maps if m.path.startswith(str(tmp_path))]
        assert sum(m.rss for m in ours) == 3 * 8 << 20
        assert sum(m.pss for m in ours) < 1.05 * (8 << 20)
    assert read(store.load({})) == WRITTEN


def test_a_disk_that_fills_up_leaves_nothing_behind(store):
    with writes_fail_beyond(1000), pytest.raises(OSError, match="too large"):
        store.save(KEY, dict(CONTENTS))
    assert upkeep.survey(store.folder).size == 0


def test_the_last_of_a_disk_is_left_for_others(store, tmp_path, monkeypatch):
    nearly_full = shutil.disk_usage(tmp_path)._replace(total=100 << 20, free=5 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: nearly_full)
    with pytest.raises(OSError, match="too full"):
        store.save(KEY, dict(CONTENTS))


def test_a_read_only_store_loads_but_does_not_save(store, tmp_path):
    store.save(KEY, dict(CONTENTS)).close()
    with read_only(tmp_path):
        assert read(store.load(KEY)) == CONTENTS
        with pytest.raises(PermissionError):
            store.save({}, {"new": b"bytes"})


def test_the_folder_is_private(tmp_path, monkeypatch):
    store, umask = Store(tmp_path / "new", 1 << 30), os.umask(0)
    try:
        store.save(KEY, dict(CONTENTS)).close()
    finally:
        os.umask(umask)
    assert not [path for path in tmp_path.rglob("*") if path.stat().st_mode & 0o077]
    store.folder.path.chmod(0o777)
    store.load(KEY).close()
    assert store.folder.path.stat().st_mode & 0o777 == 0o700
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(PermissionError, match="another user"):
        store.load(KEY)


def test_a_mapping_outlives_its_file_and_ends_with_its_last_user(store, tmp_path):
    lease = store.save(KEY, dict(CONTENTS))
    lease.close()
    file = lease.names["a [1024, 1024]"]
    shutil.rmtree(store.folder.path)
    file.evict()
    file.check()
    view = memoryview(file.buffer)
    del lease, file
    assert view.tobytes() == BIG
    del view
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_work_runs_in_parallel(tmp_path):
    both = threading.Barrier(2, timeout=30)
    arrivals = Store(tmp_path, 0, cpus=(0, 1)).in_parallel(lambda _: both.wait(), "ab")
    assert sorted(arrivals) == [0, 1]
