"""Real machines, against the answers of hwloc and lscpu."""

import json
import tarfile
from pathlib import Path

import pytest

from cpu_backend.cli.main import main
from cpu_backend.host.detect import read_machine
from tests.host.machines import GIB, plan
from tests.host.rules import check_rules

# Threads of a single rank, and its memory nodes.
SNAPSHOTS = {
    "arm-biglittle-no-numa": (5, [0]),
    "arm-kunpeng920-2s-4n": (127, [0, 1, 2, 3]),
    "cgroup1-slurm-opteron": (6, [0, 1]),
    "cgroup2-slurm-opteron": (6, [0, 1]),
    "cpusetfs-opteron-8s-offline": (10, [1, 2, 3, 4]),
    "epyc-7451-2s-8n": (47, [0, 1, 2, 3, 4, 5, 6, 7]),
    "intel-raptorlake-hybrid": (6, [0]),
    "power7-256cpu-sparse-nodes": (252, [0, 1, 4, 5, 8, 9, 12, 13]),
    "power9-gpu-memory-nodes": (32, [0, 8]),
    "qemu-hbm-nvm-cpuless-nodes": (6, [0, 1, 2]),
    "riscv-milkv-pioneer-4n": (63, [0, 1, 2, 3]),
    "s390x-z13-lpar-drawer": (8, [0]),
    "s390x-z196-kvm": (3, [0]),
    "xeon-4s-smt2-offline-siblings": (7, [0]),
    "xeon-cascadelake-2s-snc2": (39, [0, 1, 2, 3]),
    "xeon-memoryless-nodes": (8, [5, 6, 8, 9]),
    "xeon-nehalem-4s-smt2-sparse-nodes": (31, [0, 2, 3]),
    "xeon-skylake-2s-smt2": (15, [0, 1]),
}
ARCHES = {"x86_64": "x86", "aarch64": "arm", "ppc64": "power", "ppc64le": "power"}
ARCHES |= {"s390x": "s390x", "riscv64": "riscv"}


@pytest.fixture(scope="module")
def snapshot(shared_dir, tmp_path_factory):
    directory = tmp_path_factory.mktemp("snapshots")

    def unpack(name: str) -> Path:
        if not (directory / name).exists():
            with tarfile.open(shared_dir / "topologies" / f"{name}.tar.gz") as archive:
                members = [member for member in archive if "/cache" not in member.name]
                archive.extractall(directory / name, members, filter="tar")
        return directory / name

    return unpack


@pytest.mark.parametrize("name", SNAPSHOTS)
def test_doctor_agrees_with_hwloc_and_lscpu(name, snapshot, shared_dir, capsys):
    expected = json.loads((shared_dir / "topologies" / f"{name}.json").read_text())
    assert main(["doctor", "--json", "--sysroot", str(snapshot(name))]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["arch"] == ARCHES[expected["arch"]]
    for key in ("cpus", "allowed_cpus", "cores"):
        assert found[key] == expected[key]
    nodes = expected["nodes"] or {"0": {"cpus": expected["cpus"], "memory_bytes": None}}
    assert found["nodes"].keys() == nodes.keys()
    for key, node in nodes.items():
        assert found["nodes"][key]["cpus"] == [c for c in node["cpus"] if c in expected["cpus"]]
        # hwloc gives no size for a node that has no memory.
        assert (found["nodes"][key]["memory_bytes"] or None) == node["memory_bytes"]


@pytest.mark.parametrize("name", SNAPSHOTS)
def test_plans_hold_the_rules(name, snapshot):
    machine = read_machine(snapshot(name))
    single = plan(machine)
    check_rules(machine, 1, single)
    assert (len(single.ranks[0].cpus), list(single.ranks[0].memory_nodes)) == SNAPSHOTS[name]

    hosts = [node for node in machine.nodes if machine.allowed_cpus & set(node.cpus)]
    per_node = plan(machine, len(hosts))
    check_rules(machine, len(hosts), per_node)
    for node, rank in zip(hosts, per_node.ranks, strict=True):
        assert set(rank.cpus) <= set(node.cpus)


@pytest.mark.parametrize(
    ("name", "isa", "feature"),
    [
        ("xeon-cascadelake-2s-snc2", "avx512_vnni", "avx512_vnni"),
        ("xeon-nehalem-4s-smt2-sparse-nodes", "generic", "sse4_2"),
        ("arm-biglittle-no-numa", "i8mm", "i8mm"),
        ("power9-gpu-memory-nodes", "vsx3", "vsx"),
        ("power7-256cpu-sparse-nodes", "generic", "vsx"),
        ("s390x-z13-lpar-drawer", "generic", "vx"),
        ("riscv-milkv-pioneer-4n", "generic", "v"),
    ],
)
def test_features_and_variant(name, isa, feature, snapshot, capsys):
    main(["doctor", "--json", "--sysroot", str(snapshot(name))])
    found = json.loads(capsys.readouterr().out)
    assert found["isa"] == isa
    assert feature in found["features"]
    assert found["dtypes"] == ["bfloat16", "float16", "float32"]


def test_memoryless_nodes_take_dram_before_persistent_memory(snapshot):
    machine = read_machine(snapshot("xeon-memoryless-nodes"))
    assert [rank.memory_nodes for rank in plan(machine, 4).ranks] == [(5,), (8,), (6,), (9,)]
    assert plan(machine, need=500 * GIB).ranks[0].memory_nodes == (5, 6, 7, 8, 9)


def test_hybrid_machines_compute_on_their_fast_cores(snapshot):
    laptop = plan(read_machine(snapshot("intel-raptorlake-hybrid")))
    phone = plan(read_machine(snapshot("arm-biglittle-no-numa")))
    assert sorted(laptop.ranks[0].cpus) == [0, 2, 4, 6, 8, 10]
    assert phone.ranks[0].cpus == (7, 3, 4, 5, 6)
