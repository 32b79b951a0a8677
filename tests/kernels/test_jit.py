"""The kernels' cache across upgrades, on made-up modules of the package."""

import os
import sys
from importlib import import_module, invalidate_caches

import pytest

import gtrain
from gtrain.kernels import jit

_KERNEL = "from gtrain.kernels.jit import kernel\n{}\n@kernel\ndef value():\n    return {}\n"
MODULES = {
    "made_top": _KERNEL.format("from gtrain import (\n    made_middle,\n)", "made_middle.value() + 1000"),
    "made_middle": _KERNEL.format("from gtrain.made_low import value as low", "low() + 100"),
    "made_low": _KERNEL.format("from gtrain.made_constant import STEP", "STEP + 10"),
    "made_constant": "STEP = 1\n",
}


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Return what imports the top kernel as a new process would."""

    def forget():
        for name in MODULES:
            sys.modules.pop(f"gtrain.{name}", None)
            vars(gtrain).pop(name, None)
        for function in vars(jit).values():
            getattr(function, "cache_clear", invalidate_caches)()

    for name, text in MODULES.items():
        (tmp_path / f"{name}.py").write_text(text)
    monkeypatch.setattr(gtrain, "__path__", [*gtrain.__path__, str(tmp_path)])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield lambda: forget() or import_module("gtrain.made_top").value
    forget()


@pytest.mark.parametrize(
    ("name", "old", "new", "expected"),
    [("made_middle", "100", "200", 1211), ("made_low", "10", "20", 1121), ("made_constant", "1", "2", 1112)],
)
def test_new_code_runs_wherever_a_kernel_gets_it_from(start, tmp_path, name, old, new, expected):
    assert start()() == 1111
    before = (file := tmp_path / f"{name}.py").stat()
    file.write_text(MODULES[name].replace(old, new))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))  # as installers that fix the time leave it
    assert start()() == expected


def test_the_same_code_is_not_compiled_again(start):
    assert start()() == (again := start())()
    assert again.stats.cache_hits and not again.stats.cache_misses
