"""Zip archives: told from the formats that are zips inside, and unpacked within limits."""

import logging
import os
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

from gtrain.errors import InputError
from gtrain.memory.scratch import OTHER_SCRATCH, check_disk, mib, scratch_folder
from gtrain.readers import signatures
from gtrain.readers.files import reading

log = logging.getLogger("gtrain")

ARCHIVE, WORKBOOK, NPZ = "archive", "workbook", "npz"
MOST_MEMBERS = 100_000
# An archive may unpack to this size whatever its own, and beyond it to so many times its own.
_ANY_SIZE, _MOST_RATIO = 256 << 20, 200
_ASIDE = "gtrain-unzipped-"
_ENCRYPTED = 1  # a bit of a member's flags


def kind_of(file: Path) -> str | None:
    """Return what a zip file holds, and None for any other file."""
    if not file.is_file():
        return None
    with reading(file):
        with file.open("rb") as stream:
            if stream.read(4) not in (b"PK\x03\x04", b"PK\x05\x06"):
                return None
        with zipfile.ZipFile(file) as archive:
            names = archive.namelist()
    if "word/document.xml" in names:
        raise signatures.not_read(file, "a Word document", "Save its table as CSV.")
    if "[Content_Types].xml" in names or "mimetype" in names:
        return WORKBOOK
    if {"data.pkl", "version"} <= {name.partition("/")[2] for name in names}:
        raise signatures.not_read(file, *signatures.PYTORCH)
    return NPZ if names and all(name.endswith(".npy") and "/" not in name for name in names) else ARCHIVE


def extract(file: Path, folder: Path) -> None:
    """Unpack a zip after checking every member. zipfile yields no more than a member's stated size."""
    with zipfile.ZipFile(file) as archive:
        members = [member for member in archive.infolist() if not member.filename.startswith("__MACOSX/")]
        if len(members) > MOST_MEMBERS:
            raise InputError(
                f"{file} holds {len(members):,} files; gtrain unpacks at most {MOST_MEMBERS:,}. "
                "Unpack it yourself, and give the folder."
            )
        for member in members:
            _check_member(file, member)
        size = sum(member.file_size for member in members)
        if size > max(_ANY_SIZE, _MOST_RATIO * file.stat().st_size):
            raise InputError(
                f"{file} would unpack to {mib(size)}, over {_MOST_RATIO} times its size. "
                "If you trust it, unpack it yourself and give the folder."
            )
        check_disk(folder, size, f"Unpacking {file}", OTHER_SCRATCH)
        archive.extractall(folder, members)


def _check_member(file: Path, member: zipfile.ZipInfo) -> None:
    name = PureWindowsPath(member.filename)  # which knows both kinds of slash
    if name.anchor or ".." in name.parts:
        raise InputError(
            f"{file} holds {member.filename!r}, a path that leads out of the archive. Pack it again."
        )
    if member.flag_bits & _ENCRYPTED:
        raise InputError(f"{file} is a zip with a password. Unpack it yourself, and give the folder.")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others have no bound
        method = zipfile.compressor_names.get(member.compress_type, "an unknown method")  # type: ignore[attr-defined]
        raise InputError(f"{file} is a zip packed with {method}. Unpack it yourself, and give the folder.")


@contextmanager
def unpacked(file: Path) -> Iterator[Path]:
    """Yield a scratch folder with the archive's name and content. Mapped arrays outlive it."""
    scratch = scratch_folder()
    with tempfile.TemporaryDirectory(prefix=_ASIDE, dir=scratch, ignore_cleanup_errors=True) as aside:
        (folder := Path(aside, file.name)).mkdir()
        with reading(file):
            extract(file, folder)
        with _short_names(aside):
            yield folder


def only_file(folder: Path) -> Path | None:
    """Return the one file of an unpacked archive. Another archive is refused, as it might hold itself."""
    files = [file for file in folder.rglob("[!.]*") if file.is_file()]
    if len(files) == 1 and kind_of(files[0]) == ARCHIVE:
        raise InputError(f"{files[0]} is a zip within a zip. Unpack the outer one first.")
    return files[0] if len(files) == 1 else None


@contextmanager
def _short_names(aside: str) -> Iterator[None]:
    """Have messages say `data.zip/nodes.csv`, without the scratch folder that it was unpacked into."""

    def shorten(record: logging.LogRecord) -> bool:
        record.msg, record.args = record.getMessage().replace(aside + os.sep, ""), ()
        return True

    log.filters.insert(0, shorten)  # before any filter that collects messages
    try:
        yield
    except InputError as error:
        raise InputError(str(error).replace(aside + os.sep, "")) from None
    finally:
        log.removeFilter(shorten)
