import logging
import os
import runpy
import sys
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


@pytest.fixture(autouse=True)
def _isolated(tmp_path_factory, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("GTRAIN_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("GTRAIN_MIRROR", (tmp_path_factory.getbasetemp() / "no-mirror").as_uri())  # no network


@pytest.fixture(autouse=True)
def _auto_is_the_cpu(request, monkeypatch):
    """Only tests marked `cuda` see a GPU. The others, and the processes that they start, expect a CPU."""
    if not request.node.get_closest_marker("cuda"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture(autouse=True)
def _log_as_in_a_new_process(monkeypatch):
    """A command that a test runs sets the log up, for the rest of the process."""
    log = logging.getLogger("gtrain")
    monkeypatch.setattr(log, "handlers", [])
    log.setLevel(logging.NOTSET)


def pytest_addoption(parser):
    parser.addoption("--twins", action="store_true", help="run on the plain-torch twins, as a GPU does")


def pytest_configure(config):
    if torch.cuda.is_available():
        torch.cuda.init()  # before a test hides the devices
    if config.getoption("--twins"):
        sys.path.append(folder := str(Path(__file__).parent / "twins"))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        runpy.run_path(f"{folder}/sitecustomize.py")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
