import gc
import logging
import os
import runpy
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():  # Triton reads this when it is first imported
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=20, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("GTRAIN_DATA"):
        pytest.skip("GTRAIN_DATA does not name a folder of real graphs")
    return Path(os.environ["GTRAIN_DATA"]).resolve()


@pytest.fixture(scope="session", autouse=True)
def _caches(tmp_path_factory):
    """Keep all tests, and the fixtures that they share, from the user's cache and from the network."""
    folder = tmp_path_factory.mktemp("caches")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GTRAIN_CACHE", str(folder / "shared"))
        patch.setenv("GTRAIN_MIRROR", (folder / "no-mirror").as_uri())
        yield folder


@pytest.fixture(autouse=True)
def _isolated(_caches, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("GTRAIN_CACHE", tempfile.mkdtemp(dir=_caches))


@pytest.fixture(autouse=True)
def _log_as_in_a_new_process(monkeypatch):
    """A command that a test runs sets the log up, for the rest of the process."""
    log = logging.getLogger("gtrain")
    monkeypatch.setattr(log, "handlers", [])
    log.setLevel(logging.NOTSET)


def pytest_addoption(parser):
    parser.addoption("--twins", action="store_true", help="run on the plain-torch twins, as a GPU does")


def pytest_configure(config):
    if config.getoption("numprocesses", None):  # the workers fill the cores, and inherit this
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    if torch.cuda.is_available():
        torch.cuda.init()  # before a test hides the devices
    if config.getoption("--twins"):
        sys.path.append(folder := str(Path(__file__).parent / "twins"))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        runpy.run_path(f"{folder}/sitecustomize.py")


def pytest_collection_finish():
    gc.freeze()  # or each full garbage collection walks through all that torch and PyG have loaded


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Only tests marked `cuda` see a GPU. The others, their fixtures and their processes expect a CPU."""
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("cuda"):
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            patch.setattr(torch.cuda, "is_available", lambda: False)
            patch.setattr(torch.cuda, "device_count", lambda: 0)
        return (yield)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
