"""The file of --models, as people save and type it, and the memory plan made from it."""

import pytest

from cpu_backend.cli.main import main
from cpu_backend.errors import Refusal
from cpu_backend.plugin import member
from cpu_backend.plugin.member import Member
from cpu_backend.router import budget, models_file

CLEAN = """\
chat:
  model: org/chat
  max-model-len: 512
  enable-prefix-caching: false
  idle-seconds: 60
1.10:
"""
GIB = 2**30


def read(tmp_path, content):
    path = tmp_path / "models.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return models_file.read(str(path))


def commands(entries):
    found = member.read_commands({entry.name: entry.options for entry in entries})
    return [(each.words, entry.idle_seconds) for each, entry in zip(found, entries, strict=True)]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("512", '"512"').replace("false", "'False'").replace("60", '"60"'),
        CLEAN.replace("chat:", "“chat”:").replace("org/chat", "“org/chat”"),
        CLEAN.replace("max-model-len", "Max_Model_Len").replace("idle-", "--IDLE-"),
        "---\n# Ours\n" + CLEAN.replace("\n", "  \n").rstrip(),
    ],
    ids=["clean", "BOM and CRLF", "UTF-16", "quotes", "curly quotes", "case", "spaces"],
)
def test_all_read_alike(tmp_path, content):
    chat = "org/chat --max-model-len 512 --no-enable-prefix-caching --served-model-name chat"
    expected = [(chat.split(), 60), (["1.10", "--served-model-name", "1.10"], None)]
    assert commands(read(tmp_path, content)) == expected


def test_an_anchor_shares_options(tmp_path):
    _, second = read(tmp_path, "a: &common\n  model: x\n  seed: 1\nb:\n  <<: *common\n  model: y\n")
    assert second.options == {"--model": "y", "--seed": 1}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "names no model"),
        ("- chat", "names no model"),
        ("chat: [", "cannot be read"),
        (b"caf\xe9:", "cannot be read"),
        ("chat:\nembed:\n'chat':", "line 3 repeats 'chat'"),
        ("a:\n  seed: 1\n  seed: 2", "line 3 repeats 'seed'"),
        ("a:\n  max-num-seqs: 1\n  max_num_seqs: 2", "sets max-num-seqs twice"),
        ("port: 8000", "'port' is followed by 8000"),
        ("--help:", "cannot be a model's name"),
        ("a:\n  port: 8001", "all models share one port"),
        ("a:\n  API_KEY: secret", "all models share one port"),
        ("a:\n  model:", "gives model no value"),
        ("a:\n  model: --port=1", "is no model's name"),
        ("a:\n  idle-seconds: 5m", "Give a number of seconds"),
        ("a:\n  idle-seconds: -1", "Give a number of seconds"),
        ("a:\n  idle-second: 5", "no key idle-second. Is it idle-seconds"),
        ("a:\n  api-k: secret", "no key api-k"),
        ("models:\n  chat:\n    model: x", "no key chat"),
        ("a:\n  max-num-seqs: many", "'a' has a fault: argument --max-num-seqs"),
    ],
)
def test_a_fault_is_named(tmp_path, content, cause):
    with pytest.raises(Refusal, match=cause):
        commands(read(tmp_path, content))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--api_key", " "], "would leave the server open"),
        (["--port=70000"], "Choose another --host or --port"),
        (["--ssl-certfile=absent.pem"], "Name two PEM files"),
    ],
)
def test_the_ports_flags_are_checked_first(tmp_path, capsys, flags, cause):
    read(tmp_path, CLEAN)
    assert main(["serve", "--models", str(tmp_path / "models.yaml"), *flags]) == 1
    assert cause in capsys.readouterr().err


def needs(name, least, most):
    return Member(
        member.Command([name], []), GIB, GIB, least * GIB, most * GIB, is_sized_by_user=False
    )


@pytest.mark.parametrize(
    ("memory", "shares", "all_stay_awake"),
    [(100, [30, 9, 2], True), (21, [12, 6, 2], True), (13, [10, 4, 2], False)],
)
def test_what_is_spare_is_shared_equally(memory, shares, all_stay_awake):
    plan = budget.divide([needs("a", 10, 30), needs("b", 4, 9), needs("c", 2, 2)], memory * GIB)
    assert [each / GIB for each in plan.shares.values()] == shares
    assert plan.all_stay_awake == all_stay_awake


def test_the_largest_must_fit_beside_the_others_asleep():
    with pytest.raises(Refusal, match=r"a needs 10.00 GiB, and the others keep 2.00 GiB"):
        budget.divide([needs("a", 10, 30), needs("b", 4, 9), needs("c", 2, 2)], 12 * GIB)
