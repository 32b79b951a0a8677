"""The error for anything that the user can put right."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class InputError(ValueError):
    """Bad data or settings. The message names the cause and the way out; the command exits with 2."""


def unknown(kind: str, name: object, choices: Iterable[str]) -> InputError:
    """Return the error for a name that is not among `choices`, offering the nearest one."""
    choices = list(choices)
    nearest = get_close_matches(str(name), choices, n=1, cutoff=0.6)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices[:40])}."
    return InputError(f"Unknown {kind} {name!r}. {hint}")


@contextmanager
def prefixed(place: str) -> Iterator[None]:
    """Start the message of an `InputError` in the block with `place`, unless that is empty."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}" if place else str(error)) from None
