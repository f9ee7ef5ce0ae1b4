"""The files of KV blocks: their format, their cap, and what a fault costs."""

import os
import resource
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cpu_backend.cli.main import main
from cpu_backend.store.blocks import HEADER_BYTES, BlockFiles

BLOCK = bytes(range(250)) * 4
FILE_BYTES = HEADER_BYTES + len(BLOCK)


def name(number):
    return f"{number:064x}"


def made(root, count=100):
    files = BlockFiles(root, count * FILE_BYTES)
    files.create()
    return files


def read(files, number):
    parts = [bytearray(300), bytearray(700)]
    return b"".join(parts) if files.read(name(number), [*map(memoryview, parts)]) else None


def test_format_1_is_read(tmp_path):
    shutil.copytree(Path(__file__).with_name("format1"), tmp_path, dirs_exist_ok=True)
    assert read(made(tmp_path), 1) == BLOCK


def test_only_the_user_can_read_them(tmp_path):
    (tmp_path / "prefixes").mkdir(0o777)
    previous = os.umask(0)
    try:
        made(tmp_path).write(name(1), memoryview(BLOCK), 1)
    finally:
        os.umask(previous)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert modes == {0o700, 0o600}


@pytest.mark.parametrize(
    "change",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: data[:-5] + b"\xff" + data[-4:],
        lambda data: data.replace(b"kv 1", b"kv 2"),
        lambda data: bytes(len(data)),
    ],
    ids=["empty", "torn", "longer", "altered", "another format", "zeros"],
)
def test_damage_is_a_miss_and_is_removed(tmp_path, change):
    files = made(tmp_path)
    files.write(name(1), memoryview(BLOCK), 1)
    assert read(files, 1) == BLOCK
    path = files.path / name(1)
    path.write_bytes(change(path.read_bytes()))
    assert read(files, 1) is None and not files.has(name(1))


def test_a_file_under_another_name_a_link_and_a_pipe_are_misses(tmp_path):
    files = made(tmp_path)
    files.write(name(1), memoryview(BLOCK), 1)
    shutil.copy(files.path / name(1), files.path / name(2))
    (files.path / name(1)).rename(tmp_path / "elsewhere")
    (files.path / name(1)).symlink_to(tmp_path / "elsewhere")
    os.mkfifo(files.path / name(3))
    assert [read(files, number) for number in (1, 2, 3, 4)] == [None] * 4


def test_the_least_recently_used_go_first(tmp_path):
    files = made(tmp_path, 10)
    for number in range(1, 16):
        files.write(name(number), memoryview(BLOCK), number)
        files.touch(name(1), 100)
    assert [n for n in range(1, 16) if files.has(name(n))] == [1, *range(7, 16)]
    (files.path / "notes.txt").write_text("not ours")
    BlockFiles(tmp_path, 0).prune()
    assert {path.name for path in files.path.iterdir()} == {"notes.txt", "size"}


def test_the_cache_command_shows_and_removes_them(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CPU_BACKEND_CACHE_DIR", str(tmp_path))
    files = made(tmp_path)
    files.write(name(1), memoryview(BLOCK), 1)
    assert main(["cache", "prune"]) == main(["cache", "list"]) == 0
    assert "1 KV block of users' prompts" in capsys.readouterr().out
    assert main(["cache", "prune", "--all"]) == 0
    assert files.sizes() == []


def test_writers_share_one_cap(tmp_path):
    def write(first):
        own = made(tmp_path, 20)
        for number in range(first, first + 100):
            own.write(name(number), memoryview(BLOCK), number % 100)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, (0, 100, 200)))
    assert 18 <= len(made(tmp_path).sizes()) <= 20


def test_a_write_that_fails_leaves_nothing(tmp_path):
    files, limits = made(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            files.write(name(1), memoryview(BLOCK), 1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in files.path.iterdir()] == ["size"]
