"""The hooks of the loop."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from gtrain.errors import InputError, unknown
from gtrain.training.state import State

Hook = Callable[[State], Any]


class Callback:
    """Code that the training loop calls at set points.

    Override the hooks that you need, or give them as functions: `Callback(on_step_end=f)`.
    Each is handed the run's state, and may end the run with `state.stop()`.
    """

    def __init__(self, **hooks: Hook) -> None:
        for name, hook in hooks.items():
            setattr(self, _checked(name), hook)

    def on_train_start(self, state: State) -> None:
        """Training begins, or resumes."""

    def on_epoch_start(self, state: State) -> None:
        """An epoch begins, or resumes."""

    def on_batch_start(self, state: State) -> None:
        """`state.current` is about to be trained on."""

    def on_batch_end(self, state: State) -> None:
        """The batch's gradient has been added to the window's."""

    def on_step_start(self, state: State) -> None:
        """The window's gradient is complete, unscaled and clipped."""

    def on_step_end(self, state: State) -> None:
        """The weights have moved."""

    def on_validation_end(self, state: State) -> None:
        """`state.scores` is new."""

    def on_epoch_end(self, state: State) -> None:
        """`state.history` has this epoch's row."""

    def on_checkpoint(self, state: State) -> None:
        """A checkpoint has been written."""

    def on_train_end(self, state: State) -> None:
        """Training is over, for whatever reason, an error included."""


HOOKS = tuple(name for name in vars(Callback) if name.startswith("on_"))


def _checked(name: str) -> str:
    if name not in HOOKS:
        raise unknown("callback hook", name, HOOKS)
    return name


def hooks_of(callback: Any) -> Mapping[str, Hook]:
    """Return a callback's hooks. A plain function is the hook of its name, or else `on_epoch_end`."""
    if isinstance(callback, type):
        raise InputError(f"The callback {callback.__name__} is a class. Give {callback.__name__}().")
    if hooks := {_checked(name): getattr(callback, name) for name in dir(callback) if name.startswith("on_")}:
        # The empty methods of `Callback` are left out, so that one can tell which hooks are in use.
        return {
            k: hook for k, hook in hooks.items() if getattr(hook, "__func__", None) is not vars(Callback)[k]
        }
    if not callable(callback):
        raise InputError(f"The callback {callback!r} is no function, and has no method such as on_epoch_end.")
    name = getattr(callback, "__name__", "")
    return {_checked(name) if name.startswith("on_") else "on_epoch_end": callback}


class Hooks:
    """The hooks of a run's callbacks. Calling it with a hook's name calls them in order."""

    def __init__(self, state: State, callbacks: Iterable[Any]) -> None:
        tables = [hooks_of(callback) for callback in callbacks]
        self._state = state
        self.by_name = {name: [table[name] for table in tables if name in table] for name in HOOKS}

    def __call__(self, name: str) -> None:
        for hook in self.by_name[name]:
            hook(self._state)
