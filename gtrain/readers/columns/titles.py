"""Column titles as Neo4j and Neptune write them: `age:int`, `tags:string[]`, `:START_ID(Person)`, `~id`."""

import re
from typing import NamedTuple

_ROLES = "id|label|start_id|end_id|type|ignore"
_TYPES = (
    "int|long|float|double|bool|boolean|byte|short|char|string|point|duration|date|(?:local)?(?:date)?time"
)
_TYPED = re.compile(
    rf"(?P<name>.*?):(?:(?P<role>{_ROLES})(?:\((?P<space>.*)\))?"
    rf"|(?:{_TYPES})(?:\((?:single|set)\))?(?P<array>\[\])?)(?:{{.*}})?",
    re.IGNORECASE,
)
_NEPTUNE = {"~id": ":id", "~label": ":label", "~from": ":start_id", "~to": ":end_id"}


class Title(NamedTuple):
    """A column's title, taken apart."""

    name: str
    role: str = ""  # such as ":id"
    space: str = ""  # within which its ids are unique
    is_array: bool = False  # its items stand between semicolons


def title_of(text: str) -> Title:
    if role := _NEPTUNE.get(text.lower()):
        return Title(text[1:], role)
    if ":" not in text or not (found := _TYPED.fullmatch(text)):
        return Title(text)
    role = f":{found['role'].lower()}" if found["role"] else ""
    return Title(found["name"], role, found["space"] or "", bool(found["array"]))


def names_of(text: str) -> list[str]:
    """Return all that a column answers to: its whole title, its role, and its name without the type."""
    name, role, _, _ = title_of(text)
    if role == ":ignore" or name == text:
        return [text]
    return [text, *filter(None, [role, None if text.startswith("~") else name])]
