"""The command, in this process."""

import csv
import io
import logging
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest.mock import patch

import pytest

from gtrain.cli.main import main


def gtrain(*arguments):
    """Return the exit status, and what was printed. Skip the test if the command needs a missing extra."""
    if arguments[:1] == ("tune",):
        pytest.importorskip("optuna")
    if any(str(word).endswith(".ttl") for word in arguments):
        pytest.importorskip("pyoxigraph")
    printed, logger = io.StringIO(), logging.getLogger("gtrain")
    with (
        patch.object(sys, "argv", ["gtrain", *map(str, arguments)]),
        patch.object(logger, "handlers", []),
        redirect_stdout(printed),
        redirect_stderr(printed),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    logger.setLevel(logging.NOTSET)
    return ended.value.code, printed.getvalue()


def read_csv(file):
    with open(file, encoding="utf-8", newline="") as rows:  # noqa: PTH123
        return list(csv.DictReader(rows))
