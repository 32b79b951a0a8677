"""What follows training: exact scores, the final steps, the baselines, and a prediction for every node."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from gtrain.arrays import Array
from gtrain.dataloaders.loader import Loader
from gtrain.distributed.ranks import Ranks
from gtrain.files import write_text
from gtrain.graph.graph import Graph
from gtrain.inference.batched import loader_pass
from gtrain.inference.metrics import ValidationScores, evaluate
from gtrain.inference.propagation import PropagationBaseline
from gtrain.inference.spreading import LabelPropagation
from gtrain.memory import tables
from gtrain.models.model import Model
from gtrain.report.details import report_details
from gtrain.report.score_rows import main_group
from gtrain.runs import folder as run_folder
from gtrain.runs import machine
from gtrain.runs.baselines import Estimator, baselines
from gtrain.runs.config import RunConfig
from gtrain.runs.folder import DETAILS, write_report
from gtrain.runs.output import write_table
from gtrain.runs.predictor import Predictor
from gtrain.training.state import State

Groups = Mapping[str, Array]


def finish(
    folder: Path, config: RunConfig, graph: Graph, state: State, seconds: dict[str, float]
) -> dict[str, Any]:
    """Write the predictions and the metrics of a trained model, and return the metrics.

    All ranks share the passes of the network. The first does the rest.
    """
    seconds, model, ranks = dict(seconds), state.net, state.ranks
    facts: dict[str, Any] = {}
    if config.eval_sampler is not None:
        facts["sampled"] = _sampled(config, graph, model, ranks)
    with _timed(seconds, "inference"):
        predictor = Predictor.after_training(model, graph, config.inference.chunk_bytes)
        predictor.infer_all(ranks)
    facts |= {"best_epoch": state.best_epoch, "seconds": seconds}
    return ranks.on_first(lambda: _conclude(folder, config, predictor, facts, ranks.size))


def _held_out(graph: Graph) -> dict[str, Array]:
    return {name: graph.splits[name] for name in ("val", "test") if len(graph.splits[name])}


def _conclude(
    folder: Path, config: RunConfig, predictor: Predictor, facts: dict[str, Any], ranks: int
) -> dict[str, Any]:
    graph, device, seconds = predictor.graph, predictor.model.device, facts["seconds"]
    held_out = _held_out(graph)
    with tables.recycling():
        judge = ValidationScores(graph, graph.splits["val"], config.train.monitor)
        propagation = PropagationBaseline(LabelPropagation(graph, device), judge)
        with _timed(seconds, "final"):
            predictor.fit_postprocessing(propagation, config.final)
        raw_scores = predictor.take_raw_scores(held_out)
        metrics = predictor.scores(held_out) | {"network": raw_scores}
        if config.final.baselines and held_out:
            with _timed(seconds, "baselines"):
                metrics["baselines"] = _baseline_scores(baselines(propagation, device), graph, held_out)
        del propagation
        shown = held_out.get(main_group(metrics) or "", np.empty(0, np.int32))
        details = report_details(graph, shown, predictor.logits(predictor.nodes()))
    write_table(folder / run_folder.PREDICTIONS, predictor.table(predictor.nodes()))
    metrics |= facts | machine.peak_device_memory(device) | {"peak_memory_mib": machine.peak_memory_mib()}
    metrics["environment"] = machine.environment(config.device, ranks)
    write_text(folder / DETAILS, json.dumps(details))
    run_folder.write_metrics(folder, metrics)
    write_report(folder)
    return metrics


@contextmanager
def _timed(seconds: dict[str, float], name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    seconds[name] = time.perf_counter() - started


def _baseline_scores(estimators: dict[str, Estimator], graph: Graph, groups: Groups) -> dict[str, Any]:
    found = {}
    for kind in list(estimators):
        estimator = estimators.pop(kind)  # so that its weights are freed before the next is fitted
        estimator.fit()
        parts = estimator.logits(np.concatenate(list(groups.values()))).split([*map(len, groups.values())])
        scored = zip(groups.items(), parts, strict=True)
        found[kind] = {name: evaluate(graph, nodes, part).scores() for (name, nodes), part in scored}
    return found


def _sampled(config: RunConfig, graph: Graph, model: Model, ranks: Ranks) -> dict[str, Any]:
    assert config.eval_sampler is not None
    options, scores = {"seed": config.seed, **dict(config.loader)}, {}
    for name in _held_out(graph):
        loader = Loader(graph, config.eval_sampler, name, **options)
        with ranks.leader_first():
            loader.prepare(model.hops, training=False)
        scores[name] = evaluate(graph, loader.nodes, loader_pass(model, loader, ranks)).scores()
    return scores
