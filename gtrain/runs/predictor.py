"""`Predictor`: the one route from a trained model to predictions and scores."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from gtrain.arrays import Array
from gtrain.distributed.ranks import ALONE, Ranks
from gtrain.errors import InputError
from gtrain.graph.graph import Graph
from gtrain.graph.ids import Ids
from gtrain.inference.blocks import with_neighbours
from gtrain.inference.exact import exact_inference
from gtrain.inference.metrics import check_finite, evaluate, score_groups
from gtrain.inference.postprocess import Postprocessing, fit_postprocessing
from gtrain.inference.propagation import PropagationBaseline
from gtrain.inference.spreading import LabelPropagation
from gtrain.memory import tables
from gtrain.models.label_inputs import assign_folds
from gtrain.models.model import Model
from gtrain.readers.tables.numbering import read_ids
from gtrain.runs.config import FinalConfig
from gtrain.runs.output import prediction_table

AskedIds = Iterable[Any] | str | int | os.PathLike[str]


@dataclass(eq=False)
class Predictor:
    """Predicts with a trained model, on the training graph or a new one.

    The end of training calls `infer_all` and `fit_postprocessing`, which keep the logits of all nodes.
    For a saved run (restore.py), it computes only what the asked nodes depend on.
    """

    model: Model
    graph: Graph  # with the run's split; only its training labels are read
    scored: Graph  # the same, with the labels to score against
    folds: Array  # for each target node, the fold that its label was hidden with in the run, or -1
    commonest: Array  # the majority baseline's answer
    chunk_bytes: int
    postprocessing: Postprocessing = field(default_factory=Postprocessing)
    fallbacks: dict[str, int] = field(default_factory=dict)  # what the model has not met, and how often
    _raw: Tensor | None = None  # the model's logits for all target nodes
    _final: Tensor | None = None  # the same, post-processed

    @classmethod
    def after_training(cls, model: Model, graph: Graph, chunk_bytes: int) -> "Predictor":
        return cls(model, graph, graph, assign_folds(graph), graph.examples.majority, chunk_bytes)

    def infer_all(self, ranks: Ranks) -> None:
        """Run the model for all target nodes, in a pass that the ranks share."""
        self._raw = self._infer(None, ranks)

    def fit_postprocessing(self, propagation: PropagationBaseline, steps: FinalConfig) -> None:
        """Choose Correct and Smooth and the temperature on the validation set."""
        assert self._raw is not None, "infer_all comes first"
        self._raw = tables.moved(self._raw, propagation.spreader.device)
        check_finite(self._raw)
        self.postprocessing, self._final = fit_postprocessing(
            propagation, self._raw, smooth=steps.correct_and_smooth, calibrate=steps.calibrate
        )

    def take_raw_scores(self, groups: Mapping[str, Array]) -> dict[str, Any]:
        """Return the scores of the model alone, and free its logits."""
        raw, self._raw = self._raw, None
        assert raw is not None, "infer_all comes first"
        return {name: evaluate(self.scored, n, tables.taken(raw, n)).scores() for name, n in groups.items()}

    def logits(self, nodes: Array) -> Tensor:
        """Return the final logits of `nodes`."""
        if self._final is not None:
            whole = np.array_equal(nodes, np.arange(len(self._final), dtype=np.int32))
            return self._final if whole else tables.taken(self._final, nodes)
        graph, smoothing = self.graph, self.postprocessing.correct_and_smooth
        if smoothing is None or not len(smoothed := nodes[self.folds[nodes] < 0]):
            return self._infer(nodes).div_(self.postprocessing.network_temperature)
        needed = _within(graph, smoothed, smoothing.hops)
        needed[nodes] = True
        raw = self._infer(found := np.flatnonzero(needed))
        if not needed.all():
            raw = tables.zeros(len(needed), raw.shape[1]).index_copy_(0, torch.from_numpy(found), raw)
        with tables.recycling():
            final = self.postprocessing.apply(LabelPropagation(graph, self.model.device), raw)
        return tables.moved(tables.taken(final, nodes), tables.HOST)

    def table(self, nodes: Array, *, probabilities: bool = False, embeddings: bool = False) -> pa.Table:
        """Return a row of predictions for each of `nodes`."""
        logits = tables.moved(self.logits(nodes), tables.HOST)
        vectors = self._infer(nodes, embeddings=True) if embeddings else None
        return prediction_table(self.graph, nodes, logits, probabilities=probabilities, embeddings=vectors)

    def scores(self, groups: Mapping[str, Array]) -> dict[str, Any]:
        """Return scores as `metrics.json` holds them, for named sets of labelled nodes."""
        logits = self.logits(np.concatenate([np.empty(0, np.int32), *groups.values()]))
        parts = logits.split([len(nodes) for nodes in groups.values()])
        scored = {name: (groups[name], part) for name, part in zip(groups, parts, strict=False)}
        return score_groups(self.scored, scored, self.commonest) | {"final": asdict(self.postprocessing)}

    def nodes(self, ids: AskedIds | None = None) -> Array:
        """Return the numbers of the target nodes with these ids, in their order; without ids, of all."""
        graph = self.scored
        if ids is None:
            return np.arange(graph.target.count, dtype=np.int32)
        if isinstance(ids, os.PathLike):
            return read_ids(Path(ids).expanduser(), graph)
        known, asked = Ids.of(graph.target.ids, graph.target.count), _as_texts(ids)
        nodes = known.match(asked)
        if len(missing := np.flatnonzero(nodes < 0)):
            kind = f" of the type {graph.target.name!r}" if len(graph.node_types) > 1 else ""
            more = f", nor with {len(missing) - 1:,} more of the listed ids" if len(missing) > 1 else ""
            if isinstance(ids, str) and os.path.isfile(ids):  # noqa: PTH113 (any text may be asked)
                more = ". For a file of ids, give a pathlib.Path"
            raise InputError(
                f"There is no node{kind} with the id {asked[missing[0]][:100]!r}{more}. "
                f"This data's ids look like {known[0][:100]!r}; a new node needs the data that holds it."
            )
        return nodes

    def groups(self, ids: AskedIds | None) -> dict[str, Array]:
        """Sort the labelled nodes by the run's split, so that later data cannot test on a training node."""
        nodes, left = self.nodes(ids), np.zeros(self.scored.target.count, bool)
        left[nodes] = self.scored.labelled[nodes]
        groups = {name: members[left[members]] for name, members in self.graph.splits.items()}
        left[np.concatenate(list(groups.values()))] = False
        groups["new"] = np.flatnonzero(left).astype(np.int32)
        if ids is None:
            del groups["train"]
        if found := {name: members for name, members in groups.items() if len(members)}:
            return found
        what = "nodes outside the run's training set" if ids is None else "listed nodes"
        raise InputError(f"None of the {what} has a label to score against. Give labels, or use predict.")

    def _infer(self, nodes: Array | None, ranks: Ranks = ALONE, *, embeddings: bool = False) -> Tensor:
        options: dict[str, Any] = {"chunk_bytes": self.chunk_bytes, "embeddings": embeddings}
        return exact_inference(ranks, self.model, self.graph, nodes, folds=self.folds, **options)


def _within(graph: Graph, nodes: Array, hops: int) -> Array:
    """Return a mask of the target nodes whose messages reach `nodes` in at most `hops` steps."""
    reached = np.zeros(graph.num_nodes, bool)
    reached[nodes] = True
    newest = reached.copy()
    for _ in range(hops):
        if not newest.any() or reached[: graph.target.count].all():
            break
        newest = with_neighbours(graph, newest) & ~reached
        reached |= newest
    return reached[: graph.target.count]


def _as_texts(ids: Any) -> list[str]:
    for unpack in ("tolist", "to_pylist", "to_list"):  # numpy, torch and pandas; Arrow; polars
        if hasattr(ids, unpack):
            ids = getattr(ids, unpack)()
            break
    values = list(ids) if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids]
    values = [int(v) if isinstance(v, float) and v.is_integer() and abs(v) < 2**53 else v for v in values]
    for value in values:
        if isinstance(value, bool) or not isinstance(value, str | int | np.integer):
            raise InputError(f"ids holds {value!r}. List the nodes' ids, as text or whole numbers.")
    return [str(value) for value in values]
