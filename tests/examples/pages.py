"""The code blocks of the manual, fenced or indented."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

_FENCED = r"^ *(?P<fence>```+|~~~+)(?P<kind>[^\n]*)\n(?P<fenced>.*?)^ *(?P=fence)$"
_INDENTED = r"(?:(?<=\n\n)|(?<=-->\n))(?P<indented>(?:(?:    |\t)[^\n]*\n)+)"


@dataclass(frozen=True)
class Example:
    line: int
    kind: str
    text: str
    file: str | None  # after a line such as "`shops/nodes.csv`:"
    parsed_only: bool  # after a line such as "<!-- parsed only: needs a GPU -->"


def examples(page):
    for found in re.finditer(f"{_FENCED}|{_INDENTED}", page, re.MULTILINE | re.DOTALL):
        before = page[: found.start()]
        lead = before.rstrip().rpartition("\n")[2].strip()
        file = re.fullmatch(r"`(\S+\.\w+)`:", lead)
        yield Example(
            before.count("\n") + 1,
            "sh" if found["indented"] else found["kind"].strip(),
            textwrap.dedent(found["indented"] or found["fenced"]),
            file and file[1],
            bool(re.fullmatch(r"<!-- parsed only: .+ -->", lead)),
        )
