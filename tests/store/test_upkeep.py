"""The size cap, and `cpu-backend cache`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cpu_backend.cli.main import main
from cpu_backend.host import settings
from cpu_backend.store import Store, entry, upkeep
from tests.store.faults import files, flip, make_newer

MIB = 1 << 20


@pytest.fixture
def store(tmp_path, monkeypatch):
    """It has room for two entries."""
    monkeypatch.setenv(settings.CACHE_DIR, str(tmp_path))
    return Store(tmp_path, 5 * MIB // 2)


def add(store, name, used_at=None):
    key = {"kind": "weights", "model": name}
    lease = store.save(key, {"own": name.encode() * MIB, "common": b"common"})
    if used_at:
        lease.close()
        os.utime(store.folder.entries / entry.entry_id(key), (used_at, used_at))
    return lease


def models(store):
    return {record.entry.key["model"] for record in upkeep.survey(store.folder).records}


def cache(capsys, *arguments):
    status = main(["cache", *arguments, "--json"])
    return status, json.loads(capsys.readouterr().out)


def test_the_least_recently_used_entry_goes(store):
    add(store, "a", used_at=1)
    add(store, "b", used_at=2)
    store.load({"kind": "weights", "model": "a"}).close()
    add(store, "c", used_at=3)
    assert models(store) == {"a", "c"}
    assert upkeep.survey(store.folder).size <= store.cap
    assert store.verify() == {}


def test_an_entry_in_use_stays_however_old(store, capsys):
    lease = add(store, "a")
    os.utime(store.folder.entries / entry.entry_id({"kind": "weights", "model": "a"}), (1, 1))
    add(store, "b", used_at=2)
    add(store, "c", used_at=3)
    assert models(store) == {"a", "c"}
    assert cache(capsys, "prune", "--all")[1]["removed_entries"] == 1
    assert [each["state"] for each in cache(capsys, "list")[1]["entries"]] == ["in use"]
    assert store.verify() == {}
    lease.close()
    assert cache(capsys, "prune", "--all")[1]["bytes"] == 0


def test_an_entry_beyond_the_cap_evicts_nothing(store):
    add(store, "a", used_at=1)
    with pytest.raises(OSError, match="exceed the cap"):
        add(store, "big")
    assert models(store) == {"a"}


def test_pruning_leaves_a_writer_alone(store):
    refusals = []

    def prune_now(name, file):
        with pytest.raises(TimeoutError) as refusal:
            upkeep.prune(store.folder, 0, wait=False)
        refusals.append(refusal)

    store.save({}, {"a": b"bytes"}, prune_now).close()
    assert refusals
    assert store.load({}).names["a"].artifact.size == 5


def test_prune_deletes_only_the_stores_own_files(store, tmp_path, capsys):
    add(store, "a", used_at=1)
    folder, like_ours = store.folder, "0" * 64
    places = (tmp_path, folder.path, folder.entries, folder.artifacts, folder.drafts)
    others = [place / "notes.txt" for place in places] + [tmp_path / like_ours]
    (folder.entries / like_ours).mkdir()
    others.append(folder.entries / like_ours / like_ours)
    for path in others:
        path.write_text("mine")
    (folder.artifacts / like_ours).symlink_to(others[0])
    others.append(folder.artifacts / like_ours)
    cache(capsys, "prune", "--all")
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == {
        *others,
        folder.path / "lock",
    }


def test_list_verify_and_prune(store, tmp_path, capsys):
    add(store, "a", used_at=1)
    add(store, "b", used_at=2)
    status, listing = cache(capsys, "list")
    assert [each["key"]["model"] for each in listing["entries"]] == ["b", "a"]
    on_disk = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    assert (status, listing["artifacts"], listing["bytes"]) == (0, 3, on_disk)
    assert cache(capsys, "verify") == (0, {"damaged": {}})

    flip(store.folder.artifacts / entry.digest(b"b" * MIB))
    assert main(["cache", "verify"]) == 1
    assert "altered" in capsys.readouterr().out
    cache(capsys, "prune")
    assert models(store) == {"a"}
    assert cache(capsys, "prune", "--max-size", "2MiB")[1]["removed_entries"] == 0

    make_newer(files(tmp_path, "entries")[0])
    assert main(["cache", "list"]) == 0
    assert "other format" in capsys.readouterr().out
    assert cache(capsys, "prune")[1]["bytes"] == 0


@pytest.mark.parametrize("command", ["list", "verify", "prune"])
def test_an_absent_store_is_empty_and_stays_absent(store, tmp_path, capsys, command):
    assert main(["cache", command]) == 0
    assert "0 entries, 0 artifacts" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


def test_a_bad_size_is_refused(store, capsys, monkeypatch):
    assert main(["cache", "prune", "--max-size", "lots"]) == 1
    assert "--max-size='lots' is not a size" in capsys.readouterr().err
    monkeypatch.setenv(settings.CACHE_SIZE, "-1")
    assert main(["cache", "list"]) == 1
    assert "CPU_BACKEND_CACHE_SIZE='-1' is not a size" in capsys.readouterr().err


def test_where_the_store_lives():
    assert settings.cache_dir({}) == Path.home() / ".cache/cpu-backend"
    assert settings.cache_dir({"XDG_CACHE_HOME": "/x", settings.CACHE_DIR: ""}) == Path(
        "/x/cpu-backend"
    )
    assert settings.cache_dir({settings.CACHE_DIR: '"~/My Store"\r'}) == Path.home() / "My Store"
    assert settings.cache_size({settings.CACHE_SIZE: "0"}) == 0


@pytest.mark.parametrize(("disk", "cap"), [(100, 50), (4000, 1000)])
def test_the_default_cap_grows_with_the_disk(tmp_path, monkeypatch, disk, cap):
    usage = shutil.disk_usage(tmp_path)._replace(total=disk << 30)
    monkeypatch.setattr(shutil, "disk_usage", {tmp_path: usage}.get)
    assert settings.cache_size({settings.CACHE_DIR: f"{tmp_path}/not/made/yet"}) == cap << 30


def test_the_command_imports_neither_torch_nor_vllm(store):
    command = [sys.executable, "-X", "importtime", "-m", "cpu_backend.cli", "cache", "list"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "cpu_backend.store" in imports and "torch" not in imports and "vllm" not in imports


@pytest.mark.parametrize(
    ("typed", "removed"),
    [
        (["org/Chat"], {"org/Chat"}),
        (["--model", " ORG/chat "], {"org/Chat"}),
        (["--config", "server.yaml"], {"org/Chat"}),
        (["org/Chat-GGUF:q8_0"], {"org/Chat-GGUF/chat-Q8_0.gguf"}),
        (["org/Chat-GGUF"], {"org/Chat-GGUF/chat-Q8_0.gguf", "org/Chat-GGUF/chat-Q4_0.gguf"}),
        (["./deleted/"], {"{folder}/deleted"}),
        (["org"], set()),
        ([""], set()),
    ],
)
def test_one_model_can_be_removed(tmp_path, monkeypatch, capsys, typed, removed):
    monkeypatch.setenv(settings.CACHE_DIR, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    Path("server.yaml").write_bytes(b"\xef\xbb\xbfmodel: 'org/Chat'\r\nport: 1\r\n")
    store = Store(tmp_path, 1 << 30)
    names = {"org/Chat", "org/Chat-GGUF/chat-Q8_0.gguf", "org/Chat-GGUF/chat-Q4_0.gguf"}
    names |= {str(tmp_path), f"{tmp_path}/deleted"}
    for name in names:
        for kind in ("weights", "programs"):
            store.save(
                {"kind": kind, "model": name}, {"own": name.encode(), "common": b"c"}
            ).close()
    assert main(["cache", "prune", *typed]) == (0 if removed else 1)
    assert names - models(store) == {name.format(folder=tmp_path) for name in removed}
    assert len(upkeep.survey(store.folder).artifacts) == len(models(store)) + 1
    assert removed or "It has: /" in capsys.readouterr().err
