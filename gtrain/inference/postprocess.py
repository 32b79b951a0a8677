"""From the network's logits to the final ones, by settings that were picked on the validation nodes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gtrain.graph.graph import Graph
from gtrain.inference import correct_smooth
from gtrain.inference.correct_smooth import CorrectAndSmooth
from gtrain.inference.propagation import PropagationBaseline
from gtrain.inference.spreading import LabelPropagation
from gtrain.memory import tables


@dataclass(frozen=True)
class Postprocessing:
    """Correct and Smooth, and then a temperature. Runs store these fields by name.

    Training nodes keep the network's answers, since smoothing shows each its own label.
    """

    correct_and_smooth: CorrectAndSmooth | None = None
    temperature: float = 1.0
    network_temperature: float = 1.0

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Postprocessing":
        smoothing = saved["correct_and_smooth"] and CorrectAndSmooth(**saved["correct_and_smooth"])
        return cls(smoothing, float(saved["temperature"]), float(saved["network_temperature"]))

    def apply(self, spreader: LabelPropagation, logits: Tensor) -> Tensor:
        """Return the final logits of all target nodes, on the spreader's device."""
        smoothing, logits = self.correct_and_smooth, tables.moved(logits, spreader.device)
        return self.scaled(spreader.graph, logits, smoothing.apply(spreader, logits) if smoothing else logits)

    def scaled(self, graph: Graph, logits: Tensor, smoothed: Tensor) -> Tensor:
        final, train = tables.mapped(lambda rows: rows / self.temperature, smoothed), graph.splits["train"]
        return tables.put(final, train, lambda some: tables.rows_at(logits, some) / self.network_temperature)


def fit_postprocessing(
    propagation: PropagationBaseline, logits: Tensor, *, smooth: bool, calibrate: bool
) -> tuple[Postprocessing, Tensor]:
    """Choose Correct and Smooth and the temperatures on the validation set. Also return the final logits.

    `logits` are on the spreader's device. Smoothing takes no more steps than label propagation needs.
    """
    spreader, judge, graph = propagation.spreader, propagation.judge, propagation.spreader.graph
    if not len(val := graph.splits["val"]):
        return Postprocessing(), logits

    def temperature(rows: Tensor) -> float:
        return graph.examples.kind.fit_temperature(rows, graph.labels[val]) if calibrate else 1.0

    own = temperature(of_network := tables.taken(logits, val))
    postprocessing, smoothed = Postprocessing(None, own, own), logits
    if smooth and graph.num_edges:
        best, tried = correct_smooth.fit(spreader, logits, judge.sample(), propagation.steps)
        final = temperature(of_tried := tables.taken(tried, val))
        # Judged once calibrated: any smoothing lowers an overconfident network's loss, however it answers.
        if judge(of_tried.div_(final)) > judge(of_network.div_(own)):
            postprocessing, smoothed = Postprocessing(best, final, own), tried
    return postprocessing, postprocessing.scaled(graph, logits, smoothed)
