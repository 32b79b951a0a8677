"""`Trainer`: what users hold. It trains models, and scores them."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from torch import nn

from gtrain.dataloaders.loader import Loader
from gtrain.distributed.ranks import ALONE, join
from gtrain.errors import InputError, unknown
from gtrain.graph.graph import Graph
from gtrain.inference.batched import loader_pass
from gtrain.inference.exact import exact_inference
from gtrain.inference.metrics import evaluate
from gtrain.kernels.backend import Backend
from gtrain.labels.metrics import Evaluation
from gtrain.models.user_model import as_model
from gtrain.settings import read_bound
from gtrain.training import fingerprint, records
from gtrain.training.config import TrainConfig
from gtrain.training.hardware import Precision, find_device, running_with
from gtrain.training.session import Setup, prepare


class Trainer:
    """Trains a model, and scores it. `options` are the `train.*` keys."""

    def __init__(
        self,
        *,
        device: str | torch.device = "auto",
        precision: str = "auto",
        backend: Backend = "auto",
        memory: Any = None,
        chunk_bytes: int | str | None = None,
        callbacks: Sequence[Any] = (),
        **options: Any,
    ) -> None:
        if backend not in get_args(Backend):
            raise unknown("backend", backend, get_args(Backend))
        if precision not in get_args(Precision):
            raise unknown("precision", precision, get_args(Precision))
        self._setup = Setup(
            TrainConfig(**options),
            find_device(device),
            precision,
            backend,
            chunk_bytes,
            read_bound(memory),
            tuple(callbacks),
        )

    def _running(self) -> AbstractContextManager[None]:
        return running_with(self._setup.backend, self._setup.memory, self._setup.device)

    def train(
        self,
        model: nn.Module,
        train_loader: Loader,
        val_loader: Loader | None = None,
        *,
        watch: Mapping[str, Any] | None = None,
        out: str | os.PathLike[str] | None = None,
        resume: bool = False,
    ) -> list[dict[str, Any]]:
        """Train, leave the best weights in `model`, and return a row an epoch.

        Without `val_loader`, the graph's validation nodes are scored exactly. `watch` names more sets of
        nodes to score then. The folder `out` gets the history, the best weights and checkpoints, and
        `resume` goes on from the last of those. Under torchrun, all ranks must call this together.
        """
        if resume and out is None:
            raise InputError("resume=True needs the folder of the run. Give it as `out`.")
        ranks, folder = join(), None if out is None else Path(out).expanduser()
        with ranks.together(), self._running(), ExitStack() as stack:
            net = as_model(model, train_loader.graph, self._setup.device, train_loader.sampler.hops)
            session = prepare(replace(self._setup, ranks=ranks), net, train_loader, val_loader, watch)
            launch = records.Launch(ranks)
            resume = bool(launch.find([folder] if folder else []) or ranks.on_first(lambda: resume))
            if not resume:
                session.take_initial_weights()
            if folder is not None and not ranks.rank:
                goes_on = resume and (folder / records.HISTORY).exists()
                stack.enter_context(records.locked(folder) if goes_on else records.claimed(folder))
                launch.sign(folder)
                session.write_to(folder, fingerprint.of_data(train_loader.graph))
            if resume:
                session.resume()
            session.run()
        return session.state.history

    def inference(self, model: nn.Module, loader: Loader) -> Evaluation:
        """Score the loader's nodes over sampled batches."""
        net = as_model(model, loader.graph, self._setup.device, loader.sampler.hops)
        if not len(loader.nodes):
            raise InputError("The loader has no nodes to score.")
        with self._running():
            loader.prepare(net.hops, training=False)
            started = time.perf_counter()
            logits = loader_pass(net, loader)
        return evaluate(loader.graph, loader.nodes, logits, time.perf_counter() - started)

    def full_graph_inference(
        self, model: nn.Module, graph: Graph, *, splits: Sequence[str] = ("train", "val", "test")
    ) -> dict[str, Evaluation]:
        """Score each split that has nodes, from one exact pass, whose time is each one's `seconds`."""
        sets = {name: nodes for name in splits if len(nodes := graph.select(name))}
        started = time.perf_counter()
        with self._running():
            asked = np.concatenate([np.empty(0, np.int32), *sets.values()])
            net = as_model(model, graph, self._setup.device)
            logits = exact_inference(ALONE, net, graph, asked, chunk_bytes=self._setup.chunk_bytes)
        seconds, parts = time.perf_counter() - started, logits.split([len(nodes) for nodes in sets.values()])
        return {
            name: evaluate(graph, sets[name], part, seconds) for name, part in zip(sets, parts, strict=False)
        }
