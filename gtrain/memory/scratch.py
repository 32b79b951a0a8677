"""The folder where arrays go when they do not fit in memory, and whether its disk has room."""

import math
import os
import shutil
import tempfile
from pathlib import Path

from gtrain.errors import InputError
from gtrain.files import cache_home

OTHER_SCRATCH = "Free some space, or set GTRAIN_SCRATCH to a folder on another disk."


def scratch_folder() -> Path:
    """Return GTRAIN_SCRATCH, else the cache, else the temporary folder, which is often a RAM disk."""
    given = os.environ.get("GTRAIN_SCRATCH")
    try:
        (folder := Path(given).expanduser() if given else cache_home()).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError) as error:  # the latter without a home folder
        if given:
            raise InputError(f"GTRAIN_SCRATCH={given} cannot be written ({error}). Name another.") from None
        return Path(tempfile.gettempdir())
    return folder


def can_spill(size: int) -> bool:
    return not is_held_in_memory(folder := scratch_folder()) and size <= shutil.disk_usage(folder).free


def check_scratch(size: int, what: str) -> None:
    """Refuse `what` before it starts, if it would put more on disk than there is room for."""
    folder = scratch_folder()
    if is_held_in_memory(folder):
        raise InputError(
            f"{what} needs {mib(size)} on disk, but {folder} is held in memory. "
            "Set GTRAIN_SCRATCH to a folder on a disk."
        )
    check_disk(folder, size, what, OTHER_SCRATCH)


def check_disk(folder: Path, size: int, what: str, hint: str) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise InputError(f"{what} needs {mib(size)} in {folder}, which has {mib(free)} free. {hint}")


def mib(size: float) -> str:
    return f"{math.ceil(size / 2**20):,}MiB"


def is_held_in_memory(folder: Path) -> bool:
    try:
        mounts = [line.split()[1:3] for line in Path("/proc/self/mounts").read_text().splitlines()]
    except OSError:
        return False
    above = {len(place): kind for place, kind in mounts if folder.resolve().is_relative_to(place)}
    return bool(above) and above[max(above)] in ("tmpfs", "ramfs")
