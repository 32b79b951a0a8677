"""What a launcher such as torchrun tells a process through the environment."""

import hashlib
import os
from itertools import count
from pathlib import Path

from gtrain.errors import InputError

# The variables for a process's rank and for the number of ranks: torchrun's, and then those of the
# `mpirun` programs through which accelerate starts several processes on CPUs.
_NAMES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
)
_trainings = count()


def place() -> tuple[int, int]:
    """Return this process's rank and the number of ranks. Without an address to meet at, it is alone."""
    for names in _NAMES if os.environ.get("MASTER_ADDR") else ():
        rank, size = (os.environ.get(name, "") for name in names)
        if size in ("", "1"):
            continue
        if not (rank.isdigit() and size.isdigit() and int(rank) < int(size)):
            raise InputError(
                f"{names[0]}={rank!r} is no rank among {names[1]}={size!r}. "
                f"Start gtrain with torchrun, or unset {names[1]}."
            )
        return int(rank), int(size)
    return 0, 1


def next_mark() -> str | None:
    """Name this process's next training, in a way that torchrun's restart repeats and no other launch does.

    The count of restarts cannot tell that: the first attempt may have been refused for another run's folder.
    """
    file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))  # RANDOM/attempt_N/RANK/error.json
    if len(file.parents) < 3:
        return None
    return hashlib.sha256(f"{file.parents[2]} {next(_trainings)}".encode()).hexdigest()[:32]
