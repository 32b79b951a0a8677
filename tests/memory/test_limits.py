"""Limits that the system sets. Control groups are made-up folders; ulimits are real, in child processes."""

import os
import subprocess
import sys

import numpy as np
import pytest

from gtrain import InputError
from gtrain.graph.mapped import open_npy
from gtrain.memory import limit, spill, system
from tests.experiments import commands

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the limits are Linux's")
MIB = 1 << 20
V1, V2 = "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw"
GROUPS = {
    "Slurm": (
        "0::/slurm/job/step",
        "/",
        V2,
        {"slurm/job/memory.max": 700, "slurm/job/step/memory.max": None},
    ),
    "systemd": ("0::/user/a.scope", "/", V2, {"user/memory.max": 900, "user/a.scope/memory.high": 700}),
    "version 1": ("5:cpu:/other\n4:memory:/job\n0::/", "/", V1, {"job/memory.limit_in_bytes": 700}),
    "container": ("0::/", "/", V2, {"memory.max": 700, "child/memory.max": 600}),
    "own group mounted": ("4:memory:/docker/1/job", "/docker/1", V1, {"job/memory.limit_in_bytes": 700}),
}


@pytest.mark.parametrize("name", GROUPS)
def test_the_lowest_limit_of_the_groups_above_the_process_holds(name, tmp_path, monkeypatch):
    memberships, root, mounted, files = GROUPS[name]
    for file, size in files.items():
        (path := tmp_path / "c groups" / file).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{size * MIB if size else 'max'}\n")
    (tmp_path / "cgroup").write_text(memberships + "\n")
    (tmp_path / "mountinfo").write_text(
        f"40 36 0:36 {root} {tmp_path}/c\\040groups rw shared:9 - {mounted}\n"
    )
    (tmp_path / "status").write_text("RssAnon:\t  512000 kB\n")
    monkeypatch.setattr(system, "PROCESS", tmp_path)
    assert (limit.capacity(), limit.capacity(sharers=2), limit.room()) == (700 * MIB, 350 * MIB, 200 * MIB)
    assert not spill.zeros(150 * MIB, np.uint8).flags.owndata
    with pytest.raises(InputError, match=r"c groups.*leaves 700MiB"):
        limit.need(300 * MIB, "It")


def limited(flag, size, *arguments):
    line = [
        "sh",
        "-c",
        f'ulimit {flag} {size >> 10} && exec "$@"',
        "sh",
        sys.executable,
        *map(str, arguments),
    ]
    return subprocess.run(line, capture_output=True, text=True, timeout=200)


@pytest.mark.parametrize(("flag", "size"), [("-v", 300 * MIB), ("-v", 1000 * MIB), ("-d", 200 * MIB)])
def test_a_ulimit_too_low_for_the_libraries_is_refused(flag, size, tmp_path):
    ran = limited(flag, size, "-m", "gtrain", "train", "--out", tmp_path / "run")
    assert ran.returncode == 2 and ran.stderr.startswith(f"Error: ulimit {flag} {size >> 10} is too little")


_PAST_THE_LIMIT = """
from gtrain import InputError
from gtrain.memory import spill
try:
    print(spill.zeros(300 << 20, "u1").flags.owndata)
except InputError as error:
    print(error)
"""


@pytest.mark.parametrize(("flag", "printed"), [("-d", "False"), ("-v", "ulimit -v 307200 leaves")])
def test_an_array_past_a_ulimit_goes_to_disk_or_is_refused(flag, printed, monkeypatch):
    monkeypatch.setitem(os.environ, "OPENBLAS_NUM_THREADS", "1")
    ran = limited(flag, 300 * MIB, "-c", _PAST_THE_LIMIT)
    assert printed in ran.stdout, ran.stderr


def test_a_file_too_large_to_map_under_ulimit_d_still_opens(tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", saved := np.arange(MIB))
    monkeypatch.setattr(system, "ulimits", lambda: {"-d": system.status("VmData")})
    monkeypatch.delattr("gtrain.graph.mapped._map")
    assert np.array_equal(open_npy(tmp_path / "x.npy"), saved)


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes."),
        RuntimeError("can't start new thread"),
        ImportError("libtorch_cuda.so: failed to map segment from shared object"),
    ],
)
def test_running_out_of_memory_names_the_limit(error, monkeypatch):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr("gtrain.cli.main.app", fail)
    monkeypatch.setattr(system, "ulimits", lambda: {"-v": 4000 << 10})
    status, printed = commands.gtrain("train")
    assert status == 1 and "Memory ran out under ulimit -v 4000" in printed
