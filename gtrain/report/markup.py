"""HTML as a tree of elements. Text is escaped when the tree is written, so it can never become markup."""

import re
from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, tostring

Content = Element | str

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
:root { --ink: #1d2430; --faint: #667085; --rule: #e2e6ec; --blue: #2563c9; --orange: #d9640a; }
body { font: 14px/1.45 system-ui, sans-serif; color: var(--ink); background: #fff;
  max-width: 1000px; margin: 28px auto; padding: 0 20px; }
h1 { font-size: 24px; margin: 0; overflow-wrap: anywhere; }
h2 { font-size: 17px; margin: 30px 0 6px; }
h3 { font-size: 14px; margin: 10px 0 4px; }
p { color: var(--faint); margin: 4px 0 10px; overflow-wrap: anywhere; }
section { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 3px 0 3px 22px; text-align: right; border-bottom: 1px solid var(--rule); }
th { color: var(--faint); font-weight: 500; white-space: nowrap; }
td { white-space: nowrap; }
th:first-child, td:first-child { padding-left: 0; }
th.text, td.text { text-align: left; }
td.text { white-space: normal; overflow-wrap: anywhere; min-width: 90px; max-width: 420px; }
.beside { display: flex; flex-wrap: wrap; gap: 8px 36px; align-items: flex-start; }
.faint { color: var(--faint); }
.bar { display: inline-block; width: 130px; height: 9px; margin-left: -12px; background: var(--rule); }
.bar > span { display: block; height: 100%; background: var(--blue); }
.settings { columns: 280px; column-gap: 36px; }
.settings > div { break-inside: avoid; display: flex; justify-content: space-between; gap: 16px;
  padding: 2px 0; border-bottom: 1px solid var(--rule); }
.settings > div > :last-child { overflow-wrap: anywhere; text-align: right; }
svg { max-width: 100%; height: auto; font-size: 11px; }
svg text { fill: var(--faint); }
"""


def tag(name: str, /, *children: Content, **attributes: object) -> Element:
    """An attribute's underscores stand for hyphens, and a last one is dropped, as in `class_`."""
    keys = (key.rstrip("_").replace("_", "-") for key in attributes)
    values = (f"{value:.5g}" if isinstance(value, float) else str(value) for value in attributes.values())
    element = Element(name, dict(zip(keys, values, strict=True)))
    for child in children:
        if not isinstance(child, str):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + child
        else:
            element.text = (element.text or "") + child
    return element


def table(titles: Sequence[str], rows: Iterable[Sequence[Content]], *, texts: int = 1) -> Element:
    """The first `texts` columns are words, and the rest numbers."""

    def line(kind: str, cells: Sequence[Content]) -> Element:
        words = (tag(kind, cell, class_="text") for cell in cells[:texts])
        return tag("tr", *words, *(tag(kind, cell) for cell in cells[texts:]))

    return tag("table", line("th", titles), *(line("td", cells) for cells in rows))


def bar(share: float) -> tuple[str, Element]:
    """Return two cells: the figure, and its bar."""
    return f"{share:.1%}", tag("span", tag("span", style=f"width:{share:.1%}"), class_="bar")


def beside(*parts: Element) -> Element:
    return tag("div", *parts, class_="beside")


def page(title: str, *body: Element) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", _STYLE),
    )
    text = tostring(tag("html", head, tag("body", *body), lang="en"), encoding="unicode", method="html")
    return f"<!DOCTYPE html>\n{_UNPRINTABLE.sub(lambda found: repr(found.group())[1:-1], text)}\n"


def shortened(name: str, most: int) -> str:
    """Cut the middle, since the names that are long are mostly URIs."""
    head = most // 3
    return name if len(name) <= most else f"{name[:head]}...{name[head + 3 - most :]}"
