"""Our parsers, each with what must hold for any bytes, and some inputs to start from."""

import json
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from cpu_backend.errors import Refusal
from cpu_backend.host import idlist, settings
from cpu_backend.host.detect import read_machine
from cpu_backend.plugin.quantization.scheme import read_scheme
from cpu_backend.store import entry
from tests.host import machines

VARIABLES = [
    *(settings.KV_CACHE_SPACE, settings.REPLICA_MEMORY, settings.CACHE_SIZE, settings.THREADS_BIND),
    *(settings.MEMORY_NODES, settings.RESERVED_CPUS, settings.OVERLAP_CORES, settings.OMP_THREADS),
    *(settings.OMP_THREAD_LIMIT, settings.ACTIVATION),
]
FILES = {
    **machines.cpu_files(4),
    **machines.node_files(0, "0-1", 8, [10, 20]),
    **machines.node_files(1, "2-3", 8, [20, 10]),
    **machines.meminfo(16, 12),
    **machines.cgroup2("/a", cpu_max="300000 100000", memory_max=2**33, memory_current=2**30),
    "sys/fs/cgroup/a/cpuset.cpus.effective": "0-3",
    "sys/fs/cgroup/a/memory.stat": "active_file 4096\ninactive_file 0",
    "proc/self/mountinfo": "1 2 0:3 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw",
    "proc/self/status": "Cpus_allowed_list:\t0-3\nMems_allowed_list:\t0-1",
    "proc/self/numa_maps": "400000 bind:0-1 anon=1",
    "proc/cpuinfo": "processor\t: 0\nphysical id\t: 0\ncore id\t: 0\nflags\t: avx2 fma",
    f"{machines.NODE}/node0/cpumap": "00000000,00000003",
    **{f"{machines.CPU}/cpu{n}/cpu_capacity": 1024 - 100 * n for n in range(4)},
}


def text_of(data):
    return data.decode(errors="surrogateescape")


def id_lists(data):
    try:
        ids = idlist.parse_ids(text_of(data))
    except ValueError:
        return
    assert len(set(ids)) == len(ids)
    assert not ids or idlist.parse_ids(idlist.format_ids(ids)) == tuple(sorted(ids))


def check_plan(machine, **environ):
    for ranks in (1, 2):
        with suppress(Refusal):
            plan = machines.plan(machine, ranks, **environ)
            assert len(plan.ranks) == ranks
            assert all(rank.cpus and set(rank.cpus) <= machine.allowed_cpus for rank in plan.ranks)


def variables(data):
    """The first byte chooses the variable."""
    environ = {VARIABLES[sum(data[:1]) % len(VARIABLES)]: text_of(data[1:])}
    with suppress(Refusal):
        assert settings.activation(environ) in (None, True, False)
        assert settings.cache_size(environ) >= 0
    check_plan(machines.machine(2, 4, 2), **environ)


@cache
def tree():
    folder = tempfile.TemporaryDirectory()
    machines.write(Path(folder.name), FILES)
    return folder


def sysfs(data):
    """The first byte chooses the file."""
    root, name = Path(tree().name), list(FILES)[sum(data[:1]) % len(FILES)]
    (root / name).write_bytes(data[1:])
    try:
        check_plan(read_machine(root))
    finally:
        machines.write(root, {name: FILES[name]})


def store_entries(data):
    """With a right checksum, so that the rest is reached."""
    with suppress(entry.Damaged, entry.OtherFormat):
        read = entry.decode(entry.digest(data).encode() + b"\n" + data, entry.entry_id({"a": 1}))
        assert all(entry.is_digest(each.digest) and each.size >= 0 for each in read.artifacts)
        assert entry.decode(entry.encode(read), entry.entry_id(read.key)) == read


def quantization_configs(data):
    try:
        config = json.loads(data)
    except (ValueError, RecursionError):
        return
    if isinstance(config, dict):
        with suppress(Refusal):
            scheme = read_scheme(config)
            assert scheme.bits in (4, 8, 16)
            assert all(type(size) is int and size > 0 for size in scheme.group_sizes + scheme.block)


_VALUES = [b"4", b"0,5 GiB", b"512MiB", b"0-3|4-7", b"1,0", b"nobind", b"0-6:2"]
_ENTRY = entry.Entry({"a": 1}, {"name": entry.Artifact("0" * 64, 12)})
_WEIGHTS = {"type": "int", "num_bits": 4, "group_size": 128, "block_structure": [128, 128]}
_CONFIGS = [
    {"quant_method": "gptq", "bits": 4, "group_size": 128, "dynamic": {"a": {"bits": 8}}},
    {"quant_method": "auto-round", "bits": 4, "packing_format": "auto_round", "rotation": None},
    {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
    {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": _WEIGHTS}}},
]
SEEDS = {
    id_lists: [b"0-3, 8", b"0-14:2", b"7 - 9,1"],
    variables: [bytes([n]) + value for n in range(len(VARIABLES)) for value in _VALUES],
    sysfs: [bytes([n]) + str(content).encode() for n, content in enumerate(FILES.values())],
    store_entries: [entry.encode(_ENTRY).partition(b"\n")[2]],
    quantization_configs: [json.dumps(each).encode() for each in _CONFIGS],
}
# Pieces that parsers often mishandle, and that changing a byte at a time would seldom find.
WORDS = [b"-1", b"0", b"9" * 400, b"9" * 5000, "²".encode(), "٣".encode(), b"\0", b"\\000", b"/"]
WORDS += [b"..", b"\n", b"null", b"[]", b"{}", b"[[1]]", b'"x"', b"1.5", b"true", b"1e999", b"NaN"]
