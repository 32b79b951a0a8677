import json
import sys

import numpy as np
import pytest
import torch

from gtrain.runs import machine


def test_the_environment_is_json_and_names_this_torch():
    found = json.loads(json.dumps(machine.environment("cpu")))
    assert torch.__version__.startswith(found["versions"]["torch"])
    assert found["hardware"]["threads"] == torch.get_num_threads()
    assert found["hardware"]["cpu"] and "gpu" not in found["hardware"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset the peak")
def test_the_peak_holds_freed_memory_until_it_is_reset():
    assert machine.reset_peak_memory()
    before = machine.peak_memory_mib()
    np.ones(200 << 20, np.uint8)
    assert machine.peak_memory_mib() - before == pytest.approx(200, abs=20)
    machine.reset_peak_memory()
    assert machine.peak_memory_mib() < before + 20
