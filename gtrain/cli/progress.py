"""Progress bars on a terminal, and plain lines anywhere else."""

import time

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from gtrain.cli.console import notes, say
from gtrain.training.callbacks import Callback
from gtrain.training.state import State
from gtrain.training.trackers import describe_epoch

_SECONDS_BETWEEN_LINES = 2.0


class ConsoleProgress(Callback):
    """Shows training's progress on the terminal."""

    def __init__(self) -> None:
        columns = TextColumn("{task.description}"), BarColumn(24), MofNCompleteColumn(), TimeElapsedColumn()
        self.bars = Progress(*columns, console=notes, transient=True, refresh_per_second=4)
        self.epochs, self.batches = self.bars.add_task("epoch"), self.bars.add_task("batch")
        self.last_line = 0.0

    def on_step_end(self, state: State) -> None:
        if notes.is_terminal:
            self.bars.start()
        self.bars.update(self.epochs, completed=state.epoch - 1, total=state.config.epoch_max)
        self.bars.update(self.batches, completed=state.batch, total=state.batches)

    def on_epoch_end(self, state: State) -> None:
        self.bars.reset(self.batches)
        due = time.monotonic() - self.last_line >= _SECONDS_BETWEEN_LINES
        if due and "console" not in state.config.trackers:  # that prints every epoch
            self.last_line = time.monotonic()
            say(describe_epoch(state.history[-1], state.config.monitor))

    def on_train_end(self, state: State) -> None:
        if notes.is_terminal:
            self.bars.stop()
