"""How the store tells checkpoints apart."""

import hashlib
import os
import shutil

import pytest

from cpu_backend.plugin.artifacts.misses import what_changed
from cpu_backend.store import Store, checkpoints, upkeep


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "model.safetensors").write_bytes(b"weights" * 3_000_000)
    return path


def fingerprint(file):
    """As a new process would."""
    return checkpoints.fingerprint(Store(file.parent, 1 << 30), [str(file)])


def sha(text):
    return hashlib.sha256(text).hexdigest().encode()


def test_only_the_bytes_count(file, tmp_path):
    content = file.read_bytes()
    expected = sha(sha(sha(content[: 16 << 20]) + sha(content[16 << 20 :]))).decode()
    assert fingerprint(file) == expected
    file.chmod(0o664)
    assert fingerprint(file) == expected
    shutil.copy(file, tmp_path / "copy")
    assert fingerprint(tmp_path / "copy") == expected
    status = file.stat()
    file.write_bytes(content[:-1] + b"!")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert fingerprint(file) != expected


@pytest.mark.parametrize(
    ("note", "is_trusted"),
    [
        ("1 {status} {digest}", True),
        ("2 {status} {digest}", False),
        ("1 {status} {digest:.63}", False),
        ("\xff", False),
        ("", False),
    ],
)
def test_a_file_is_hashed_again_unless_its_note_is_sound(file, note, is_trusted):
    true, found = fingerprint(file), file.stat()
    status = f"{found.st_ino} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"
    (path,) = (file.parent / "store" / "digests").iterdir()
    path.write_bytes(note.format(status=status, digest="a" * 64).encode("latin-1"))
    assert fingerprint(file) == (sha(b"a" * 64).decode() if is_trusted else true)
    upkeep.prune(Store(file.parent, 0).folder, 0)
    assert not path.exists()


def test_a_store_that_cannot_be_written_costs_only_time(file):
    assert checkpoints.fingerprint(Store(file, 1 << 30), [str(file)]) == fingerprint(file)


def test_a_model_has_one_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    assert checkpoints.model_name(f"./{tmp_path.name}/") == str(tmp_path)
    assert checkpoints.model_name("/hub/models--org--a-b/snapshots/12ab") == "org/a-b"
    assert checkpoints.model_name(f"org/a/b.gguf@{'0' * 40}") == "org/a/b.gguf"


def test_a_miss_is_explained_by_the_nearest_entry_of_its_model():
    key = {"kind": "weights", "model": "a", "checkpoint": "1", "versions": {"torch": "2", "x": "1"}}
    key |= {"quantization": None, "shard": [(0, 1)]}
    stored = key | {"shard": [[0, 1]]}
    near = stored | {"checkpoint": "0", "versions": {"torch": "1", "x": "1"}}
    far = near | {"quantization": "cpu_int4"}
    assert what_changed(key, [stored | {"model": "b"}]) is None
    assert what_changed(key, [far, near]) == "the contents of the checkpoint, torch (was 1, is 2)"
