"""Container limits, on fixture trees."""

import pytest

from cpu_backend.host.detect import read_machine
from tests.host.machines import GIB, cgroup2, cpu_files, gib, meminfo, node_files, plan, write

HOST = (cpu_files(96), node_files(0, "0-47", 346), node_files(1, "48-95", 347), meminfo(693, 690))
V1_MOUNTS = (
    "cgroup /sys/fs/cgroup/cpu,cpuacct cgroup rw,cpu,cpuacct 0 0\n"
    "cgroup /sys/fs/cgroup/memory cgroup rw,memory 0 0\n"
    "cgroup2 /sys/fs/cgroup/unified cgroup2 rw 0 0"
)


def cgroup1(path, directory, quota=765_000, limit=150 * GIB):
    return {
        "proc/mounts": V1_MOUNTS,
        "proc/self/cgroup": f"4:memory:{path}\n3:cpu,cpuacct:{path}\n0::/",
        f"sys/fs/cgroup/cpu,cpuacct{directory}/cpu.cfs_quota_us": quota,
        f"sys/fs/cgroup/cpu,cpuacct{directory}/cpu.cfs_period_us": 100_000,
        f"sys/fs/cgroup/memory{directory}/memory.limit_in_bytes": limit,
    }


POD = {"cpu_max": "765000 100000", "memory_max": 150 * GIB}
PODS = {
    "v2 in a namespace": cgroup2(**POD),
    "v2 on the host": cgroup2("/kubepods/pod1", **POD),
    "v2 on an ancestor": cgroup2("/pod", **POD)
    | cgroup2("/pod/app", cpu_max="max 100000", memory_max="max"),
    "v2 tighter above": cgroup2("/pod", **POD)
    | cgroup2("/pod/app", cpu_max="50000 1000", memory_max=400 * GIB),
    "v2 memory.high": cgroup2(cpu_max="7650 1000", memory_max="max", memory_high=150 * GIB),
    "v2 with no mount table": cgroup2(**POD) | {"proc/mounts": ""},
    "v2 outside its namespace": cgroup2(**POD) | {"proc/self/cgroup": "0::/../../other"},
    "v1 on the host": cgroup1("/docker/abc", "/docker/abc"),
    "v1 in a container": cgroup1("/docker/abc", ""),
    "v1 below a container's root": cgroup1("/docker/abc/job", "/job"),
    "a namespace with no remount": {
        "proc/self/mountinfo": "36 27 0:32 /../.. /sys/fs/cgroup rw - cgroup2 none rw",
        "proc/self/cgroup": "0::/",
        "proc/self/status": "Pid:\t7\nNSpid:\t7",
        "sys/fs/cgroup/pods/another/cgroup.procs": "0\n17",
        "sys/fs/cgroup/pods/another/cpu.max": "100000 100000",
        "sys/fs/cgroup/pods/ours/cgroup.procs": "1\n7",
        "sys/fs/cgroup/pods/ours/cpu.max": "765000 100000",
        "sys/fs/cgroup/pods/memory.max": 150 * GIB,
    },
    "a mounted subtree": {
        "proc/self/mountinfo": r"36 27 0:32 /pod /my\040groups rw shared:9 - cgroup2 none rw",
        "proc/self/cgroup": "0::/pod/app:1",
        "my groups/app:1/cpu.max": "765000 100000",
        "my groups/memory.max": 150 * GIB,
    },
}


@pytest.mark.parametrize("layout", PODS)
def test_a_pod_with_7_65_of_96_cpus_and_150_of_693_gib(tmp_path, layout):
    machine = read_machine(write(tmp_path, *HOST, PODS[layout]))
    assert (machine.cpu_quota, machine.cgroup_memory) == (7.65, gib(150))
    [rank] = plan(machine).ranks
    assert (len(rank.cpus), rank.memory) == (7, gib(150))
    assert [(len(r.cpus), r.memory) for r in plan(machine, 2).ranks] == [(4, gib(75)), (3, gib(75))]


@pytest.mark.parametrize(
    "files",
    [
        cgroup2(cpu_max="max 100000", memory_max="max"),
        cgroup1("/", "", quota=-1, limit=9223372036854771712),
        cgroup1("/", "", quota=-1, limit=9223372036854710272),  # with 64 KiB pages
        cgroup2("/other", **POD) | cgroup2("/mine", cpu_max="max 100000"),
        {  # Another group's subtree.
            "proc/self/mountinfo": "36 27 0:32 /other /mnt rw - cgroup2 none rw",
            "proc/self/cgroup": "0::/mine",
            "mnt/cpu.max": "765000 100000",
            "mnt/memory.max": 150 * GIB,
        },
    ],
)
def test_no_limit(tmp_path, files):
    machine = read_machine(write(tmp_path, *HOST, files))
    assert (machine.cpu_quota, machine.cgroup_memory) == (None, None)


@pytest.mark.parametrize(
    "files",
    [
        cgroup2(
            memory_max=150 * GIB,
            memory_current=100 * GIB,
            memory_stat=f"file {90 * GIB}\nactive_file {20 * GIB}\ninactive_file {50 * GIB}",
        ),
        cgroup1("/", "")
        | {
            "sys/fs/cgroup/memory/memory.usage_in_bytes": 100 * GIB,
            "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {70 * GIB}",
        },
    ],
)
def test_use_is_deducted_but_page_cache_is_not(tmp_path, files):
    assert plan(read_machine(write(tmp_path, *HOST, files))).ranks[0].memory == gib(150, 120)


def test_a_limit_above_the_machines_memory_does_not_raise_the_budget(tmp_path):
    machine = read_machine(write(tmp_path, *HOST, cgroup2(memory_max=2000 * GIB)))
    assert plan(machine).ranks[0].memory == gib(693, 690)


def test_an_empty_cpuset_inherits(tmp_path):
    parent = cgroup2("/job", cpuset_cpus_effective="48-51", cpuset_mems_effective="1")
    machine = read_machine(write(tmp_path, *HOST, parent, cgroup2("/job/step", cpuset_cpus="")))
    assert (machine.allowed_cpus, machine.allowed_nodes) == ({48, 49, 50, 51}, {1})
