"""Ctrl-C while the command starts. It is sent from inside an import, so no test depends on timing."""

import subprocess
import sys

import pytest

_INTERRUPTED = """
import runpy, signal, sys

class Interrupting:
    def find_spec(self, name, path, target=None):
        if name == {module!r}:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                {reaction}

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupting())
runpy.run_module("gtrain", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("module", "reaction"),
    [
        ("typer", "raise"),
        ("gtrain.errors", "raise"),
        ("threading", "raise"),
        ("numpy", "raise ImportError('its C extension failed to load')"),
        ("numpy", "pass"),
    ],
)
def test_no_traceback_and_no_folder(module, reaction, tmp_path):
    script = f"import sys; sys.modules.pop({module!r}, None)" + _INTERRUPTED.format(
        module=module, reaction=reaction
    )
    line = [sys.executable, "-c", script, "train", "--out", tmp_path / "run"]
    ran = subprocess.run(line, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (130, "") and not list(tmp_path.iterdir())
