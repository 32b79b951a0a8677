"""An experiment's files of results, written from the run folders alone."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np
from filelock import FileLock

from gtrain.errors import InputError
from gtrain.experiments.runner import plots, tables
from gtrain.experiments.runner.outcomes import Curve, Row
from gtrain.experiments.runner.plan import Experiment
from gtrain.experiments.runner.plots import Series
from gtrain.experiments.runner.tables import Table
from gtrain.files import write_text
from gtrain.report import markup
from gtrain.report.markup import beside, tag
from gtrain.report.score_rows import TITLES

_FILES = ("results.csv", "runs.csv", "inference.csv", "results.md", "report.html")
_CURVE_POINTS = 100
# These tables are wider than a run's.
_STYLE = """
body { max-width: 1280px; }
table { font-size: 13px; }
th, td { padding-left: 14px; }
td.text { overflow-wrap: normal; min-width: 0; }
"""


def write_results(experiment: Experiment) -> list[Table]:
    """Write the CSV files, the Markdown and the report. Return the tables that a terminal should show."""
    _check_own(experiment.out)
    with FileLock(experiment.out / ".tables.lock"):  # commands with other `--only` may run side by side
        return _write(experiment)


def _check_own(out: Path) -> None:
    """Refuse to replace files with these common names in a folder that no experiment has used."""
    if not (found := [name for name in _FILES if (out / name).exists()]):
        return
    if (out / "runs.csv").is_file():
        with (out / "runs.csv").open("rb") as runs:
            if re.match(rb"dataset,setup,.*folder,status,error", runs.readline(1 << 16)):
                return
    if not any(out.glob(f"*-{'[0-9a-f]' * 10}/seed*")):
        raise InputError(f"{out / found[0]} exists, and is no experiment's. Give another --out, or move it.")


def _write(experiment: Experiment) -> list[Table]:
    rows, out = [Row.read(cell) for cell in experiment.cells], experiment.out
    for name, records in {
        "runs.csv": list(tables.run_records(rows)),  # first: it marks the folder as an experiment's
        "results.csv": list(tables.cell_records(rows)),
        "inference.csv": list(tables.inference_records(rows)),
    }.items():
        if records:
            write_text(out / name, tables.as_csv(records))
        else:
            (out / name).unlink(missing_ok=True)
    sections: list[tuple[Table, list[Element]]] = [
        (tables.scores(rows), []),
        (tables.costs(rows), list(_training_plots(rows))),
        *((tables.inference(row), list(_inference_plots(row))) for row in rows if row.compared),
        *((make(rows), []) for make in (tables.published, tables.failures, tables.environments)),
    ]
    sections = [(table, drawn) for table, drawn in sections if table.columns]
    text = [f"# {tables.escaped(experiment.title)}", *(table.markdown() for table, _ in sections)]
    write_text(out / "results.md", "\n\n".join(text) + "\n")
    body = (_section(table, drawn) for table, drawn in sections)
    head = tag("style", _STYLE), tag("h1", experiment.title)
    write_text(out / "report.html", markup.page(experiment.title, *head, *body))
    return [table for table, _ in sections if table.title != tables.ENVIRONMENTS or table.warnings]


def _section(table: Table, drawn: Sequence[Element]) -> Element:
    listed = markup.table(list(table.columns), table.rows, texts=table.texts)
    return tag(
        "section",
        tag("h2", table.title),
        *(tag("p", note) for note in table.notes + table.warnings),
        listed,
        *drawn,
    )


def _training_plots(rows: Sequence[Row]) -> Iterator[Element]:
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        if row.finished and all(outcome.curve for outcome in row.finished):
            groups.setdefault((row.cell.dataset, TITLES[row.cell.metric]), []).append(row)
    for (dataset, metric), group in groups.items():
        curves = [
            Series(row.cell.setup, mean_curve([o.curve for o in row.finished]), n)
            for n, row in enumerate(group)
        ]
        title, caption = (
            f"Best validation {metric} so far",
            "seconds of preprocessing, training and validation",
        )
        drawn = [plots.against_time(title, caption, curves, dots=False)]
        if ends := [end for number, row in enumerate(group) if (end := _end(row, number))]:
            drawn.append(
                plots.against_time(f"Test {metric}", "seconds of preprocessing, and to best", ends, dots=True)
            )
        yield from (tag("h2", f"{dataset}: {metric} against wall time"), beside(*drawn), plots.legend(curves))


def mean_curve(curves: Sequence[Curve]) -> Curve:
    """Return the runs' mean from when all have a score. A run that has ended keeps its last."""
    start, end = max(curve[0][0] for curve in curves), max(curve[-1][0] for curve in curves)
    times = np.geomspace(start, end, _CURVE_POINTS).clip(start, end)
    reached = [
        scores[np.searchsorted(seconds, times, "right") - 1]
        for seconds, scores in (np.array(curve).T for curve in curves)
    ]
    return list(zip(times.tolist(), np.mean(reached, axis=0).tolist(), strict=True))


def _end(row: Row, style: int) -> Series | None:
    score, prepare, best = map(row.spread, ("test_score", "prepare_seconds", "best_seconds"))
    if not (score and prepare and best):
        return None
    return Series(row.cell.setup, [(prepare.mean + best.mean, score.mean)], style, score.std or 0.0)


def _inference_plots(row: Row) -> Iterator[Element]:
    metric = row.cell.metric if row.cell.metric in row.compared[0] else "accuracy"
    names = dict.fromkeys(method["method"] for method in row.compared)

    def series(*keys: str) -> list[Series]:
        points = [(m["method"], sum(m[key] for key in keys), m[metric]) for m in row.compared]
        return [
            Series(name, [p[1:] for p in points if p[0] == name], n - 1 if n else plots.INK)
            for n, name in enumerate(names)
        ]

    title = f"{row.compared[0]['split'].title()} {TITLES[metric]}"
    yield tag("h3", "Each line joins one sampler's budgets")
    yield beside(
        plots.against_time(title, "seconds of one pass", series("seconds"), dots=True),
        plots.against_time(
            title, "seconds of preprocessing and one pass", series("seconds", "prepare_seconds"), dots=True
        ),
    )
    yield plots.legend(series("seconds"))
