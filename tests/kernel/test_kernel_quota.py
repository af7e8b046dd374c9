"""CPU quotas, read from made-up trees of control groups."""

import pytest

from xplinear._kernel import threads

V1 = "cgroup cgroup rw,cpu,cpuacct", "4:cpuset:/elsewhere\n3:cpu,cpuacct:{}\n0::/\n"
V2 = "cgroup2 cgroup2 rw", "0::{}\n"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("version", "root", "group", "files", "cpus"),
    [
        (V2, "/", "/", {"cpu.max": "200000 100000\n"}, 2),
        (V2, "/", "/", {"cpu.max": "max 100000\n"}, None),
        (V2, "/", "/", {"cpu.max": "5000 100000\n"}, 1),
        (V2, "/", "/", {"cpu.max": "5000 0\n"}, None),
        (V2, "/", "/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 3),
        (V2, "/", "/a/b", {"a/cpu.max": "800000 100000", "a/b/cpu.max": "40000 10000"}, 4),
        (V2, "/", "/a", {"b/cpu.max": "100000 100000"}, None),
        (V1, "/", "/", v1(".", -1), None),
        (V1, "/", "/a/b", v1("a", 300000) | v1("a/b", -1), 3),
        (V1, "/docker/x", "/docker/x", v1(".", 150000), 2),
        (V1, "/docker/x", "/docker/x/job", v1(".", 600000) | v1("job", 500000), 5),
    ],
)
def test_the_least_quota_above_the_process_counts(tmp_path, version, root, group, files, cpus):
    top = tmp_path / "control groups"
    for name, text in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(text)
    mounted = str(top).replace(" ", r"\040")
    (tmp_path / "cgroup").write_text(version[1].format(group))
    (tmp_path / "mountinfo").write_text(
        f"1 0 8:1 / / rw - ext4 /dev/root rw\n2 1 0:9 {root} {mounted} rw shared:5 - {version[0]}\n"
    )
    assert threads.cpu_quota(str(tmp_path)) == cpus


def test_a_system_without_control_groups_has_no_quota(tmp_path):
    assert threads.cpu_quota(str(tmp_path)) is None


def test_a_quota_lowers_the_usable_cpus_and_never_raises_them(monkeypatch):
    counts = []
    for quota in (None, 10_000, 1):
        monkeypatch.setattr(threads, "cpu_quota", lambda quota=quota: quota)
        counts.append(threads.usable_cpus())
    assert counts[1:] == [counts[0], 1]
