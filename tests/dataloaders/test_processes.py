"""One fresh process, as unlike this one as it can be, serves all samplers."""

import json
import os
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import numba
import numpy as np
import pytest
import torch

from gtrain.kernels.jit import kernel
from tests.dataloaders import fresh
from tests.dataloaders.variants import SMALL

THREADS = 3


@pytest.fixture(scope="module")
def elsewhere(tmp_path_factory):
    (home := tmp_path_factory.mktemp("elsewhere") / "file").touch()  # no folder can be made below a file
    environment = {k: v for k, v in os.environ.items() if k not in ("GTRAIN_CACHE", "XDG_CACHE_HOME")}
    environment |= {"HOME": str(home), "PYTHONHASHSEED": "4242", "NUMBA_THREADING_LAYER": "workqueue"}
    command = [sys.executable, "-m", "tests.dataloaders.fresh", str(THREADS)]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture
def same_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(THREADS)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("what", ["batches", "weights"])
def test_one_seed_repeats_and_another_does_not(elsewhere, same_threads, what):
    digests = partial(getattr(fresh, what), threads=1, prefetch=4 * (what == "weights"))
    assert digests(3) == elsewhere[what]
    # A few fixed batches have only a few longest tours, so two seeds may well choose the same one.
    others = cache(digests)
    for name in SMALL:
        assert any(others(seed)[name] != elsewhere[what][name] for seed in (0, 1, 2, 4, 5, 6)), name


def test_two_loaders_at_once(elsewhere):
    assert elsewhere["at once"] == [elsewhere["batches"]] * 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_sampling_after_a_fork(elsewhere):
    assert elsewhere["forked"] == elsewhere["batches"]


def test_torchs_thread_count_stays_as_it_was_set(elsewhere):
    assert elsewhere["threads"] == THREADS


def test_a_kernel_works_with_nowhere_to_cache_it(tmp_path, monkeypatch):
    """Files stand where the folders would be, since permissions do not hold back a superuser."""
    for name in ("__pycache__", "home"):
        (tmp_path / name).touch()
    for variable in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    (source := tmp_path / "installed.py").write_text("def first(values):\n    return values[0]\n")
    exec(compile(source.read_text(), source, "exec"), module := {"__name__": "installed"})
    if sys.platform == "linux":
        with pytest.raises(RuntimeError, match="cannot cache"):
            numba.njit(cache=True)(module["first"])
    assert kernel(module["first"])(np.array([7])) == 7
