"""Write docs/settings.md from the settings' own definitions: python docs/make_settings.py"""

import json
from collections.abc import Iterator
from pathlib import Path

from pydantic.fields import FieldInfo

from gtrain.dataloaders.registry import SAMPLERS
from gtrain.runs.config import RunConfig
from gtrain.settings import Settings

PAGE = Path(__file__).with_name("settings.md")
HEAD = """# Settings

Keys are the same on the command line (`train.lr=0.01`), in a TOML file (`--config FILE`) and in Python
(`gtrain.train(data, train={"lr": 0.01})`). A run's `config.toml` holds them all as resolved.

The defaults below are those of `Trainer`, `build_model` and the samplers. `gtrain train` replaces some by
[rules that follow the graph](recipes.md#defaults), and prints those. `make_settings.py` writes this page.
"""


def row(key: str, field: FieldInfo) -> str:
    default = field.get_default(call_default_factory=True)
    shown = "" if default in (None, {}, ()) else f"`{json.dumps(default)}`"
    meaning = " ".join((field.description or "").split()).replace("|", "\\|")
    return f"| `{key}` | {shown} | {meaning} |"


def table(title: str, fields: dict[str, FieldInfo]) -> str:
    rows = (row(key, field) for key, field in fields.items())
    return "\n".join([title, "", "| Key | Default | Meaning |", "|---|---|---|", *rows, ""])


def keyed(kind: type[Settings]) -> dict[str, FieldInfo]:
    return {kind.key(name): field for name, field in kind.model_fields.items()}


def parts() -> Iterator[str]:
    fields = RunConfig.model_fields
    sections = {name: type(f.default) for name, f in fields.items() if isinstance(f.default, Settings)}
    yield HEAD
    yield table("## General", {name: field for name, field in fields.items() if name not in sections})
    for name, kind in sections.items():
        if name != "sampler":
            yield table(f"## {name}", keyed(kind))
    yield "## sampler\n\n`sampler.name` chooses one of these. `eval_sampler` takes the same keys.\n"
    for name, sampler in SAMPLERS.items():
        yield table(f"### {name}", keyed(sampler))


if __name__ == "__main__":
    PAGE.write_text("\n".join(parts()), encoding="utf-8")
