"""Variables, as people really type them."""

import re
from pathlib import Path

import pytest

from cpu_backend.errors import Refusal
from cpu_backend.host import settings
from cpu_backend.host.settings import read_settings
from tests.host.machines import GIB, machine, plan

NBSP, EN_DASH = "\N{NO-BREAK SPACE}", "\N{EN DASH}"


@pytest.mark.parametrize(
    ("value", "size"),
    [
        *((v, GIB // 2) for v in ("0.5", ".5", "0,5", "512MiB", "512m")),
        *((v, 4 * GIB) for v in ("4GiB", "4G", " 4 ", "4Gi", "4 gb", "4.0", f"4{NBSP}GiB")),
        *((v, 4 * GIB) for v in ('"4"', "'4G'", "4\r", "\ufeff4", "\N{FULLWIDTH DIGIT FOUR}")),
        *((v, None) for v in ("0", "", " ", "0.0", "0G", "AUTO", '""')),
    ],
)
def test_kv_cache_space(value, size):
    assert read_settings({"VLLM_CPU_KVCACHE_SPACE": value}).kv_cache_bytes == size


@pytest.mark.parametrize("value", ["-1", "nan", "inf", "4 GiB each", "50%", "1,024", "9" * 5000])
def test_a_size_with_no_meaning_is_refused(value):
    with pytest.raises(Refusal, match=f"VLLM_CPU_KVCACHE_SPACE='{value}' is not a size"):
        read_settings({"VLLM_CPU_KVCACHE_SPACE": value})


@pytest.mark.parametrize("name", ["VLLM_CPU_NUM_OF_RESERVED_CPU", "OMP_NUM_THREADS"])
@pytest.mark.parametrize("value", ["-1", "two", "1.5", "0-3"])
def test_a_count_with_no_meaning_is_refused(name, value):
    with pytest.raises(Refusal, match=f"{name}='{value}' is not a count"):
        read_settings({name: value})


@pytest.mark.parametrize(
    ("value", "pin"),
    [("auto", True), ("AUTO", True), ("", True), ("nobind", False), (" All\r", False)],
)
def test_binding_keywords(value, pin):
    placed = plan(machine(), VLLM_CPU_OMP_THREADS_BIND=value)
    assert (placed.ranks[0].cpus, placed.pin) == (tuple(range(8)), pin)


@pytest.mark.parametrize(
    ("value", "lists"),
    [
        *((v, [[0, 1, 2, 3, 8]]) for v in ("0-3, 8", "0 - 3,8,", "0-3 8", f"“0{EN_DASH}3,8”")),
        *((v, [range(32), range(32, 64)]) for v in ("0-31|32-63", "'0-31 | 32-63|'")),
        ('"0-31"|"32-63"', [range(32), range(32, 64)]),
        ("5,2-3,2", [[5, 2, 3]]),
        ("0-6:2", [[0, 2, 4, 6]]),
    ],
)
def test_binding_lists(value, lists):
    placed = plan(machine(nodes=2, cores=32), len(lists), VLLM_CPU_OMP_THREADS_BIND=value)
    assert [rank.cpus for rank in placed.ranks] == [tuple(cpus) for cpus in lists]
    assert [rank.memory_nodes for rank in placed.ranks] == [(n,) for n in range(len(lists))]


def test_spare_lists_go_unused():
    [rank] = plan(machine(), VLLM_CPU_OMP_THREADS_BIND="0-3|4-7").ranks
    assert rank.cpus == (0, 1, 2, 3)


@pytest.mark.parametrize(
    ("value", "ranks", "cause"),
    [
        ("3-1", 1, "runs backwards"),
        ("0-3|2-5", 2, "share CPU(s) 2-3"),
        ("0-99999999999", 1, "as high as"),
        ("4-7", 1, "CPU(s) 6-7, which are not allowed"),
        ("0-3", 2, "1 list(s) for 2 ranks"),
        ("0||1", 2, "empty"),
        ("0;1", 1, "neither a number nor a range"),
        ("-1", 1, "neither a number nor a range"),
        ("0-4:0", 1, "stride"),
    ],
)
def test_a_bad_binding_names_its_value_and_the_allowed_set(value, ranks, cause):
    with pytest.raises(Refusal) as refusal:
        plan(machine(allowed_cpus=frozenset(range(6))), ranks, VLLM_CPU_OMP_THREADS_BIND=value)
    for part in (f"VLLM_CPU_OMP_THREADS_BIND='{value}'", cause, "may use CPUs 0-5"):
        assert part in str(refusal.value)


@pytest.mark.parametrize(
    ("environ", "pin"),
    [
        ({"OMP_PROC_BIND": "close", "OMP_PLACES": "{0},{1}"}, False),
        ({"OMP_PROC_BIND": "true"}, True),  # libgomp would put two threads on a core
        ({"OMP_PROC_BIND": "yes"}, True),
        ({"OMP_PLACES": "core"}, True),
        ({"OMP_PROC_BIND": "FALSE"}, False),
        ({"OMP_PLACES": "cores"}, False),
        ({"GOMP_CPU_AFFINITY": "0 1"}, False),
        ({"KMP_AFFINITY": "granularity=fine,compact", "LD_PRELOAD": "/lib/libiomp5.so"}, False),
        ({"KMP_AFFINITY": "granularity=fine,compact"}, True),  # libgomp does not read it
        ({"OMP_PROC_BIND": "close", "VLLM_CPU_OMP_THREADS_BIND": "0-1"}, True),
    ],
)
def test_a_users_openmp_affinity_replaces_our_pinning(environ, pin):
    assert read_settings(environ).pin == pin


@pytest.mark.parametrize(("value", "on"), [("1", True), (" TRUE", True), ("0", False), ("", None)])
def test_activation(value, on):
    assert settings.activation({"CPU_BACKEND": value}) is on


def test_an_unclear_activation_is_refused():
    with pytest.raises(Refusal, match="CPU_BACKEND='2'"):
        settings.activation({"CPU_BACKEND": "2"})


def test_every_variable_is_documented():
    names = set(re.findall(r'"([A-Z][A-Z_]{5,})"', Path(settings.__file__).read_text()))
    page = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
    assert "VLLM_CPU_KVCACHE_SPACE" in names
    assert {name for name in names if f"`{name}`" not in page} == set()
