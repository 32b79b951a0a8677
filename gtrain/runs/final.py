"""What follows training: exact scores, the final steps, the baselines, and a prediction for every node."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gtrain.arrays import Array
from gtrain.dataloaders.loader import Loader
from gtrain.distributed.ranks import Ranks
from gtrain.files import write_text
from gtrain.graph.graph import Graph
from gtrain.inference import baselines
from gtrain.inference.batched import loader_pass
from gtrain.inference.layerwise import layerwise_inference
from gtrain.inference.metrics import ValidationScores, check_finite, evaluate, score_groups
from gtrain.inference.postprocess import fit_postprocessing
from gtrain.inference.propagation import PropagationBaseline
from gtrain.inference.spreading import LabelPropagation
from gtrain.kernels.backend import using
from gtrain.memory import tables
from gtrain.models.stack import Network
from gtrain.report.details import report_details
from gtrain.report.score_rows import main_group
from gtrain.runs import folder as run_folder
from gtrain.runs import machine
from gtrain.runs.config import RunConfig
from gtrain.runs.output import prediction_table, write_table
from gtrain.runs.run_files import DETAILS, write_report
from gtrain.training.state import State

Groups = Mapping[str, Array]


def finish(
    folder: Path, config: RunConfig, graph: Graph, state: State, seconds: dict[str, float]
) -> dict[str, Any]:
    """Write the predictions and the metrics of a trained model, and return the metrics.

    All ranks share the passes of the network. The first does the rest.
    """
    seconds, model, ranks = dict(seconds), state.model, state.ranks
    facts: dict[str, Any] = {}
    with using(config.backend):
        if config.eval_sampler is not None:
            facts["sampled"] = _sampled(config, graph, model, ranks)
        with _timed(seconds, "inference"):
            outputs = [layerwise_inference(ranks, model, graph, chunk_bytes=config.inference.chunk_bytes)]
    facts |= {"best_epoch": state.best_epoch, "seconds": seconds}
    return ranks.on_first(lambda: _conclude(folder, config, graph, outputs, facts, state))


def _held_out(graph: Graph) -> dict[str, Array]:
    return {name: graph.splits[name] for name in ("val", "test") if len(graph.splits[name])}


def _conclude(
    folder: Path, config: RunConfig, graph: Graph, outputs: list[Tensor], facts: dict[str, Any], state: State
) -> dict[str, Any]:
    """`outputs` holds the only reference to the network's logits, so that they can be freed."""
    seconds, steps, device = facts["seconds"], config.final, state.model.device
    held_out = _held_out(graph)
    with using(config.backend), tables.recycling():
        judge = ValidationScores(graph, graph.splits["val"], config.train.monitor)
        propagation = PropagationBaseline(LabelPropagation(graph, device), judge)
        own = tables.moved(outputs.pop(), propagation.spreader.device)
        check_finite(own)
        with _timed(seconds, "final"):
            postprocessing, logits = fit_postprocessing(
                propagation, own, smooth=steps.correct_and_smooth, calibrate=steps.calibrate
            )
        metrics = score_groups(graph, _rows_of(held_out, logits), graph.examples.majority)
        metrics["network"] = {
            name: evaluate(graph, *group).scores() for name, group in _rows_of(held_out, own).items()
        }
        metrics["final"] = asdict(postprocessing)
        del own
        if steps.baselines and held_out:
            with _timed(seconds, "baselines"):
                metrics["baselines"] = _baselines(propagation, held_out, device)
        del propagation
        shown = held_out.get(main_group(metrics) or "", np.empty(0, np.int32))
        details = report_details(graph, shown, logits)
    logits = tables.moved(logits, tables.HOST)
    write_table(folder / run_folder.PREDICTIONS, prediction_table(graph, np.arange(len(logits)), logits))
    metrics |= facts | machine.peak_device_memory(device) | {"peak_memory_mib": machine.peak_memory_mib()}
    metrics["environment"] = machine.environment(config.device, state.ranks.size)
    write_text(folder / DETAILS, json.dumps(details))
    run_folder.write_metrics(folder, metrics)
    write_report(folder)
    return metrics


@contextmanager
def _timed(seconds: dict[str, float], name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    seconds[name] = time.perf_counter() - started


def _rows_of(groups: Groups, logits: Tensor) -> dict[str, tuple[Array, Tensor]]:
    return {name: (nodes, tables.taken(logits, nodes)) for name, nodes in groups.items()}


def _baselines(propagation: PropagationBaseline, groups: Groups, device: torch.device) -> dict[str, Any]:
    graph, nodes = propagation.spreader.graph, np.concatenate(list(groups.values()))

    def scores(logits: Tensor) -> dict[str, Any]:
        parts = zip(groups.items(), logits.split([len(members) for members in groups.values()]), strict=True)
        return {name: evaluate(graph, members, part).scores() for (name, members), part in parts}

    found = {}
    if graph.target.features is not None:
        found["features_only"] = scores(baselines.features_only(graph, nodes, propagation.judge, device))
    if graph.num_edges:
        found["label_propagation"] = scores(propagation.logits(nodes))
    return found


def _sampled(config: RunConfig, graph: Graph, model: Network, ranks: Ranks) -> dict[str, Any]:
    assert config.eval_sampler is not None
    options, scores = {"seed": config.seed, **dict(config.loader)}, {}
    for name in _held_out(graph):
        loader = Loader(graph, config.eval_sampler, name, **options)
        with ranks.leader_first():
            loader.prepare(model.hops, training=False)
        scores[name] = evaluate(graph, loader.nodes, loader_pass(model, loader, ranks)).scores()
    return scores
