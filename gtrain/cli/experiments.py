"""`gtrain run` and `gtrain tune`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gtrain.cli import common

if TYPE_CHECKING:
    from gtrain.experiments.runner.tables import ResultTable


def run_command(
    file: Annotated[Path, typer.Argument(metavar="EXPERIMENT", help="A TOML file.", show_default=False)],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For runs and tables; by default runs/EXPERIMENT.")
    ] = None,
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where the datasets lie; by default beside the file.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Run only cells with this in their name.")
    ] = None,
    check: Annotated[bool, typer.Option("--check", help="Check the file and list its cells.")] = False,
) -> None:
    """Run datasets x samplers x models x settings x seeds, and write tables and a report.

    Given again, it skips finished runs and resumes broken ones.
    """
    from gtrain.cli import console
    from gtrain.experiments.runner import jobs, plan, report, schedule

    experiment = plan.read_experiment(file, out=out, data=data)
    cells = schedule.choose(experiment, only or [])
    if check:
        for cell in cells:
            done = sum(map(jobs.is_done, cell.jobs))
            console.show(
                f"{cell.title}: {done} of {len(cell.jobs)} runs done in {cell.jobs[0].folder.parent}"
            )
        return
    failed = schedule.run_cells(experiment, cells)
    for table in report.write_results(experiment):
        _print_table(table)
    console.show(f"\nreport.html, results.md and results.csv are in {experiment.out}")
    if failed:
        console.say(f"Failed runs: {failed}.", "red")
        raise typer.Exit(1)


def tune_command(
    arguments: common.DataAndSettings = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The search's folder; by default under runs/.")
    ] = None,
    config: Annotated[
        str | None, typer.Option(metavar="FILE|RECIPE", help="Settings that stay fixed.")
    ] = None,
    space: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The keys to search, in place of the default ones.")
    ] = None,
    minutes: Annotated[
        float | None, typer.Option(metavar="M", help="The time for all trials; without --trials, 20.")
    ] = None,
    trials: Annotated[int | None, typer.Option(metavar="N", min=1, help="The most trials.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the search in --out.")] = False,
    nodes: common.NodesFile = None,
    edges: common.EdgesFile = None,
    id_column: common.IdColumn = None,
    label: common.LabelColumn = None,
) -> None:
    """Search for the settings with the best validation score. Those that you give stay fixed.

    Example: gtrain tune cora/ --minutes 5 model.name=gcn
    """
    data, settings = common.split_arguments(arguments)
    from gtrain.cli import console
    from gtrain.experiments.tuning.setup import BEST, Request
    from gtrain.experiments.tuning.tune import tune

    request = Request(data, settings | common.table_flags(nodes, edges, id_column, label), config, space)
    search = tune(request, out=out, resume=resume, minutes=minutes, trials=trials)
    console.show(search.summary())
    best = shlex.quote(str(search.folder / BEST))
    console.show(f"Train with it, and see the test score: gtrain train --config {best}")


def _print_table(table: "ResultTable") -> None:
    """Pad by hand: a narrow terminal may wrap a line, but must not cut a figure short."""
    from gtrain.cli import console

    widths = [max(map(len, [title, *cells])) for title, cells in table.columns.items()]
    console.show(f"\n{table.title}")
    for cells in (tuple(table.columns), *table.rows):
        padded = (
            cell.ljust(width) if number < table.texts else cell.rjust(width)
            for number, (cell, width) in enumerate(zip(cells, widths, strict=True))
        )
        console.show("  ".join(padded).rstrip())
    for warning in table.warnings:
        console.show(warning)
