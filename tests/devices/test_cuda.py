"""What the stand-ins check, on a real GPU."""

import math

import pytest
import torch

import gtrain
from gtrain import Trainer
from gtrain.dataloaders import BackgroundGenerator, Loader
from gtrain.memory import resident, transfer
from gtrain.models.registry import LAYERS
from tests.devices.cases import CASES, GRAPHS, REPEATABLE, around_steps, run
from tests.graphs import typed_graph
from tests.training.fixtures import SMALL, fit, graph_folder, small_model

pytestmark = pytest.mark.cuda
_CYCLES = 20_000_000  # about 10 ms


@pytest.fixture(params=["resident", "sent"])
def features(request, monkeypatch):
    if request.param == "sent":
        monkeypatch.setattr(resident, "fits", lambda *_: False)


def assert_same_losses(found, expected, tolerance):
    for name in ("train_loss", "val_loss"):
        assert found.column(name) == pytest.approx(expected.column(name), rel=tolerance)


@pytest.mark.parametrize("case", REPEATABLE)
def test_training_gives_the_numbers_of_the_cpu(case, features):
    found, expected = (run(case, device=device, val_sampler="neighbor") for device in ("cuda", "cpu"))
    assert_same_losses(found, expected, 5e-3)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", LAYERS)
def test_half_precision_follows_the_cpu(name, precision):
    if precision == "bf16" and not torch.cuda.is_bf16_supported():
        pytest.skip("this GPU has no bf16")
    # A low rate, so that the steps which the loss scaler skips at first make little difference.
    found = fit(typed_graph(), model={"name": name}, lr=1e-4, device="cuda", precision=precision)
    assert_same_losses(found, fit(typed_graph(), model={"name": name}, lr=1e-4), 0.05)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("case", CASES)
def test_no_step_waits(case):
    modes = []

    def switch(mode):
        modes.append(mode)
        torch.cuda.set_sync_debug_mode(mode)

    # In a late epoch: a batch that passes the capacities so far waits, and is captured anew.
    strict = around_steps(lambda: switch("error"), lambda: switch("default"), epoch=12)
    try:
        history = run(case, {"embeddings": "none"}, device="cuda", callbacks=[strict], epoch_max=12).history
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert modes == ["error", "default"]
    assert math.isfinite(history[-1]["train_loss"])


@pytest.mark.parametrize("slow", ["copies", "work"])
def test_no_copy_is_read_early_or_overwritten(slow, monkeypatch):
    """Slow copies need the event and the pinned buffer's protection; slow work needs `record_stream`."""
    if slow == "copies":
        copy = transfer.start_copy
        monkeypatch.setattr(transfer, "start_copy", lambda *given: torch.cuda._sleep(_CYCLES) or copy(*given))
    ends = []
    for item in BackgroundGenerator((torch.full((1 << 20,), n) for n in range(30)), device="cuda"):
        if slow == "work":
            torch.cuda._sleep(_CYCLES)
        ends.append(torch.stack(item.aminmax()))
    assert torch.stack(ends).tolist() == [[n, n] for n in range(30)]


@pytest.mark.parametrize("kind", GRAPHS)
@pytest.mark.parametrize("name", LAYERS)
def test_inference_gives_the_numbers_of_the_cpu(name, kind, features):
    graph = GRAPHS[kind]()
    model = small_model(graph, name=name, label_inputs=True, residual=True)
    loader = Loader(graph, "neighbor", "val")
    expected, found = (
        [trainer.inference(model, loader).loss, trainer.full_graph_inference(model, graph)["train"].loss]
        for trainer in (Trainer(device="cpu"), Trainer(device="cuda", chunk_bytes=5000))
    )
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second GPU")
def test_a_gpu_that_is_not_the_current_one():
    assert_same_losses(run("sage typed", device="cuda:1"), run("sage typed"), 5e-3)


def test_the_metrics_have_the_peak(tmp_path):
    done = gtrain.train(graph_folder(tmp_path), out=tmp_path / "run", device="cuda", **SMALL)
    assert 0 < done.metrics["peak_device_memory_mib"] <= torch.cuda.max_memory_allocated() / 2**20 + 0.1
