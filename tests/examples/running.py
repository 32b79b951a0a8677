"""Runs one block of the manual in this process. What it does not know how to check fails."""

import argparse
import re
import runpy
import shlex
import shutil
import sys
import tomllib
from pathlib import Path
from unittest.mock import patch

import pytest
import typer
from torch.distributed.run import get_args_parser

from gtrain.cli.common import split_arguments
from gtrain.cli.main import app
from gtrain.runs.config import merge, parse
from gtrain.runs.recipes import read_config
from tests.examples.pages import ROOT
from tests.experiments.commands import gtrain

_EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def run(example, module):
    if example.file:
        Path(example.file).parent.mkdir(parents=True, exist_ok=True)
        Path(example.file).write_text(example.text, encoding="utf-8")
    elif example.kind == "python":
        code = compile(example.text, "the example", "exec")
        if not example.parsed_only:
            exec(code, vars(module))
    elif example.kind == "toml":
        _toml(example.text, example.parsed_only)
    elif example.kind == "sh":
        for line in example.text.replace("\\\n", " ").splitlines():
            if words := shlex.split(line, comments=True):
                _command(words, example.parsed_only)
    else:
        assert example.kind == "text", "Fence it as python, sh or toml, as text, or as a named file."


def _toml(text, parsed_only):
    """It is an experiment, a search space or settings."""
    name = f"example{len(list(Path().glob('example*.toml')))}.toml"
    Path(name).write_text(text, encoding="utf-8")
    if tomllib.loads(text).keys() & {"cells", "datasets", "compare"}:
        _gtrain(["run", name, *["--check"] * parsed_only], False)
    elif re.search(r"\blow =", text):
        _gtrain(["tune", "shops", "--space", name], parsed_only)
    else:
        _gtrain(["train", "shops", "--config", name, "data.features=[]"], parsed_only)  # with embeddings


def _command(words, parsed_only):
    match words:
        case [variable, *rest] if re.fullmatch(r"[A-Z_]+=.*", variable):
            _command(rest, parsed_only)
        case ["gtrain", *rest] | ["python", "-m", "gtrain", *rest]:
            _gtrain(rest, parsed_only)
        case ["torchrun", *rest]:
            launch = get_args_parser().parse_args(rest)
            assert launch.module and launch.training_script == "gtrain"
            _one_rank(launch.training_script_args, parsed_only)
        case ["accelerate", "launch", *rest]:  # it is not installed, so its own flags go unchecked
            _one_rank(rest[rest.index("gtrain") + 1 :], parsed_only)
        case ["python", script, *rest]:
            _parse_script(ROOT / script, rest)
        case ["pip", "install", *rest]:
            for extra in re.findall(r"[\[,](\w+)", " ".join(rest)):
                assert extra in _EXTRAS, f"There is no extra {extra}."
        case ["make", target]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
        case [script, *_] if "/" in script:
            assert (ROOT / script).is_file()
        case _:
            raise AssertionError(f"tests/examples/running.py cannot check: {shlex.join(words)}")


def _one_rank(words, parsed_only):
    """A page's launch commands are alternatives, so each may name the same folder."""
    _gtrain(words, parsed_only)
    shutil.rmtree("runs", ignore_errors=True)


def _gtrain(words, parsed_only):
    words = [Path(word).name if word.startswith("/") else word for word in words]  # stay in this folder
    given = typer.main.get_command(app).commands[words[0]].make_context(words[0], words[1:]).params
    if parsed_only:
        settings = split_arguments(given.get("arguments"))[1]
        parse(merge(read_config(given["config"]) if given.get("config") else {}, settings))
        return
    status, printed = gtrain(*words, *["--trials", "2"] * (words[0] == "tune"))
    assert status == 0, f"gtrain {shlex.join(words)}\n{printed}"


class _ParsedError(Exception):
    """A script has accepted its arguments."""


def _parse_script(file, words):
    """Benchmarks take minutes, so they are stopped once argparse has read their arguments."""

    def stopping(parse_arguments):
        def stop(*arguments):
            parse_arguments(*arguments)
            raise _ParsedError

        return stop

    assert "argparse" in file.read_text(encoding="utf-8"), (
        f"{file.name} must read its arguments with argparse"
    )
    parser = argparse.ArgumentParser
    with (
        patch.object(sys, "argv", [str(file), *words]),
        patch.object(sys, "path", [str(file.parent), *sys.path]),
        patch.object(parser, "parse_args", stopping(parser.parse_args)),
        patch.object(parser, "parse_intermixed_args", stopping(parser.parse_intermixed_args)),
        pytest.raises(_ParsedError),
    ):
        runpy.run_path(str(file), run_name="__main__")
