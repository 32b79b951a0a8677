import os

import pytest
import torch

from gtrain.kernels import cuda
from tests.devices.stand_ins import Graphs


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
def triton(device, monkeypatch):
    """Return a function that turns Triton on or off. On a CPU it is Triton's interpreter."""
    pytest.importorskip("triton")
    if device.type == "cpu" and not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("Triton compiles for the GPU here")
    monkeypatch.setattr(cuda, "_failures", failures := [])
    monkeypatch.setattr("gtrain.kernels.backend.compiled", lambda device: False)
    yield lambda on: monkeypatch.setattr(cuda, "_is_present", lambda device: on)
    assert not failures


@pytest.fixture
def graphs(monkeypatch):
    return Graphs(monkeypatch)
