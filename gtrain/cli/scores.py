"""The closing tables."""

from collections.abc import Mapping
from typing import Any

from rich import box
from rich.table import Table

from gtrain.cli.console import out, plain
from gtrain.report.markup import shortened
from gtrain.report.score_rows import main_group, score_rows, score_titles, smoothed

_CLASSES_IN_FULL, _WORST_CLASSES = 10, 5
_LONGEST_NAME = 36


def print_scores(metrics: Mapping[str, Any]) -> None:
    if (group := main_group(metrics)) is None:
        out.print("There are no validation or test nodes to score.")
        return
    titles = score_titles(metrics)
    table = _table("", "nodes", *titles.values())
    for name, nodes, scores, is_baseline in score_rows(metrics):
        cells = (f"{scores[key]:.2%}" if key in scores else "" for key in titles)
        table.add_row(name, f"{nodes:,}", *cells, style="dim" if is_baseline else None)
    for shown in (table, _class_table(metrics["per_class"][group], group)):
        out.print()
        out.print(shown)
    out.print()
    if smoothed(metrics):
        out.print("The scores include Correct and Smooth, which helped on the validation nodes.")


def _class_table(classes: list[dict[str, Any]], group: str) -> Table:
    title = f"{group}, by class"
    if len(classes) > _CLASSES_IN_FULL:
        title = f"{group}, lowest F1 of {len(classes):,} classes"
        classes = sorted(classes, key=lambda row: (row["f1"], -row["nodes"]))[:_WORST_CLASSES]
    table = _table(title, "nodes", "precision", "recall", "F1")
    for row in classes:
        scores = (f"{row[key]:.2%}" for key in ("precision", "recall", "f1"))
        table.add_row(
            shortened(" ".join(plain(row["class"]).split()), _LONGEST_NAME), f"{row['nodes']:,}", *scores
        )
    return table


def _table(first: str, *titles: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for title in titles:
        table.add_column(title, justify="right", no_wrap=True)
    return table
