"""The table of scores, which the terminal and the report both show."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

TITLES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced",
    "macro_f1": "macro-F1",
    "micro_f1": "micro-F1",
    "roc_auc": "ROC-AUC",
}


class ScoreRow(NamedTuple):
    """The scores of one model or baseline on one group of nodes."""

    name: str
    nodes: int
    scores: Mapping[str, float]
    is_baseline: bool = False


def main_group(metrics: Mapping[str, Any]) -> str | None:
    """Return the group of nodes to show in detail: the last, which in a run is the test split."""
    return next(reversed(metrics["nodes"]), None)


def score_titles(metrics: Mapping[str, Any]) -> dict[str, str]:
    return {key: title for key, title in TITLES.items() if any(key in metrics[g] for g in metrics["nodes"])}


def score_rows(metrics: Mapping[str, Any]) -> Iterator[ScoreRow]:
    for group, nodes in metrics["nodes"].items():
        yield ScoreRow(group, nodes, metrics[group])
    variants = {"network alone": metrics["network"]} if smoothed(metrics) and "network" in metrics else {}
    for name, groups in (variants | {"sampled": metrics.get("sampled", {})}).items():
        for group in filter(groups.__contains__, metrics["nodes"]):
            yield ScoreRow(f"{group}, {name}", metrics["nodes"][group], groups[group])
    if (last := main_group(metrics)) is not None:
        for key, groups in (metrics.get("baselines", {}) | {"majority": metrics["majority"]}).items():
            yield ScoreRow(f"{last}, {key.replace('_', ' ')}", metrics["nodes"][last], groups[last], True)


def smoothed(metrics: Mapping[str, Any]) -> bool:
    return bool(metrics.get("final", {}).get("correct_and_smooth"))
