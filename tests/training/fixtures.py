"""Short runs, and what a test can see of them without the Trainer's help."""

from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gtrain import Callback, Trainer
from gtrain.dataloaders import Loader, NeighborSampler
from gtrain.labels.metrics import Evaluation
from gtrain.models import build_model
from tests.graphs import plain_arrays, plain_graph, weights_of

SMALL = {
    "final.baselines": False,
    "final.correct_and_smooth": False,
    "model.hidden": 8,
    "sampler.name": "neighbor",
    "sampler.batch_size": 8,
    "train.epoch_max": 4,
}


@dataclass
class Fitted:
    model: torch.nn.Module
    history: list
    before: dict

    @property
    def weights(self):
        return weights_of(self.model)

    def column(self, name):
        return [row[name] for row in self.history]


def small_model(graph, **options):
    torch.manual_seed(0)
    return build_model(graph, **{"hidden": 8, "dropout": 0.0, **options})


def fit(graph=None, *, model=None, sampler=None, val_sampler=None, seed=0, keep=None, **options):
    """Train for three epochs, by default of four batches. `keep` holds the arguments of `train`."""
    graph = graph or plain_graph()
    if not isinstance(model, torch.nn.Module):
        model = small_model(graph, **(model or {}))
    loader = Loader(graph, sampler or NeighborSampler(batch_size=8), "train", seed=seed)
    val_loader = val_sampler and Loader(graph, val_sampler, "val", seed=seed)
    before, trainer = weights_of(model), Trainer(**{"epoch_max": 3, "device": "cpu", **options})
    return Fitted(model, trainer.train(model, loader, val_loader, **(keep or {})), before)


@contextmanager
def gradients_seen(model):
    """Yield a list that gets, at each step, the dense gradients that the optimiser is handed."""
    steps, names = [], {parameter: name for name, parameter in model.named_parameters()}

    def note(optimiser, *_):
        if type(optimiser).__name__ != "RowAdam":  # it follows the dense optimiser
            steps.append({n: p.grad.to_dense().clone() for p, n in names.items() if p.grad is not None})

    with register_optimizer_step_pre_hook(note):
        yield steps


def norm_of(gradients):
    return float(torch.cat([value.flatten() for value in gradients.values()]).norm())


def script_scores(monkeypatch, **columns):
    """Make the validations give these scores, one after the other."""
    real, rows = Evaluation.scores, zip(*columns.values(), strict=True)
    monkeypatch.setattr(
        Evaluation, "scores", lambda self: real(self) | dict(zip(columns, next(rows), strict=True))
    )


def without_timings(history):
    return [{name: value for name, value in row.items() if "seconds" not in name} for row in history]


def graph_folder(parent, **options):
    (folder := parent / "data").mkdir(parents=True)
    for name, array in plain_arrays(**options).items():
        np.save(folder / f"{name}.npy", array)
    return folder


class BrokenOffError(Exception):
    pass


def break_off(hook, when, error=BrokenOffError):
    """Return a callback that raises in `hook` once `when(state)` holds."""

    def check(state):
        if when(state):
            raise error

    return Callback(**{hook: check})


def noting(hook, what):
    """Return a list that gets `what(state)` at each `hook`, and the callback that fills it."""
    seen = []
    return seen, Callback(**{hook: lambda state: seen.append(what(state))})


def step_gradients(graph=None, **options):
    """Return every gradient, the embeddings' too, of each step of a run."""
    steps, callback = noting(
        "on_step_start",
        lambda state: {
            n: p.grad.to_dense().clone() for n, p in state.model.named_parameters() if p.grad is not None
        },
    )
    fit(
        graph,
        **{"epoch_max": 1, "val_every": 0, **options, "callbacks": [callback, *options.get("callbacks", ())]},
    )
    return steps
