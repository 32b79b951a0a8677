import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from gtrain import InputError
from gtrain.memory import limit, spill

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="private memory is read from /proc")
MIB = 1 << 20


def test_an_array_past_the_bound_takes_no_private_memory_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("GTRAIN_SCRATCH", str(tmp_path))
    before = limit.used()
    with limit.bounded(before + 8 * MIB):
        array = spill.zeros((64, MIB), np.uint8)
    assert not array.any()
    array[:] = 3
    assert array.sum() == 3 * 64 * MIB and limit.used() - before < 16 * MIB
    assert not list(tmp_path.iterdir())


def test_an_array_that_fits_stays_in_memory():
    assert spill.zeros(4 * MIB, np.uint8).flags.owndata


def test_the_lowest_bound_holds_until_it_is_left():
    with limit.bounded(5 * MIB):
        with limit.bounded(None), limit.bounded(9 * MIB):
            assert limit.bound() == 5 * MIB
        assert limit.room() < 0
    assert limit.bound() is None


def test_too_little_disk_is_refused_with_the_amount(tmp_path, monkeypatch):
    monkeypatch.setenv("GTRAIN_SCRATCH", str(tmp_path))
    needed = shutil.disk_usage(tmp_path).total // MIB + 1
    with pytest.raises(InputError, match=f"needs {needed:,}MiB in {tmp_path}.*GTRAIN_SCRATCH"):
        spill.on_disk((needed, MIB), np.uint8)


def test_a_scratch_folder_in_memory_is_refused(monkeypatch):
    if " /dev/shm tmpfs " not in Path("/proc/self/mounts").read_text():
        pytest.skip("no tmpfs is at hand")
    monkeypatch.setenv("GTRAIN_SCRATCH", "/dev/shm")
    with pytest.raises(InputError, match="held in memory"):
        spill.on_disk((MIB,), np.uint8)


@pytest.mark.parametrize("trouble", ["held in memory", "full"])
def test_without_a_bound_what_has_room_in_memory_needs_no_scratch_disk(trouble, tmp_path, monkeypatch):
    monkeypatch.setenv("GTRAIN_SCRATCH", str(tmp_path))
    monkeypatch.setattr(limit, "used", lambda: 500 * MIB)
    monkeypatch.setattr(limit, "capacity", lambda: 720 * MIB)
    assert not limit.fits(120 * MIB)
    monkeypatch.setattr("gtrain.memory.scratch.is_held_in_memory", lambda _: trouble == "held in memory")
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(free=MIB if trouble == "full" else 1e12)
    )
    assert limit.fits(120 * MIB) and spill.SpillArena().zeros(2 * MIB, np.uint8).size == 2 * MIB
    with pytest.raises(InputError, match="GTRAIN_SCRATCH"):
        spill.zeros(200 * MIB, np.uint8)
    with limit.bounded(720 * MIB):
        assert not limit.fits(120 * MIB)
