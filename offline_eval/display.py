"""How results show themselves: as text, as HTML, as JSON and as a DataFrame.

A result describes itself once, as paragraphs and tables. Everything in them is plain text.
"""

from __future__ import annotations

import html
import math
import textwrap
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from offline_eval.errors import import_extra

if TYPE_CHECKING:
    from pandas import DataFrame

WIDTH = 80
_NOISE = 1e-12  # A relative error this small is that of floating point.


class Table(NamedTuple):
    """Rows of cells. `align` has "<" (text) or ">" (numbers) for each column."""

    header: Sequence[str]  # empty for none
    rows: Sequence[Sequence[str]]
    align: str


# A paragraph that starts with "- " is an item of a list. An empty one is left out.
Block = str | Table


class Displayed(ABC):
    """A result that prints and converts itself. A subclass writes `blocks`."""

    @abstractmethod
    def blocks(self) -> list[Block]:
        """The result for people, as paragraphs and tables."""

    def records(self) -> list[dict[str, Any]]:
        """The rows of `to_frame`."""
        return [fields_of(self)]

    def to_dict(self) -> dict[str, Any]:
        """The result as strict JSON holds it: what is NaN or infinite becomes None."""
        return {name: json_safe(value) for name, value in self._contents().items()}

    def to_frame(self) -> DataFrame:
        """The result as a pandas DataFrame."""
        frame: DataFrame = import_extra("pandas", "tables").DataFrame(self.records())
        return frame

    def _contents(self) -> dict[str, Any]:
        return fields_of(self)

    def __str__(self) -> str:
        return as_text(self.blocks())

    def _repr_html_(self) -> str:
        # The classes keep a notebook from reading "$5 to $6" as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{as_html(self.blocks())}</div>'


def fields_of(result: Any) -> dict[str, Any]:
    """A dataclass's public fields by name."""
    return {x.name: getattr(result, x.name) for x in fields(result) if not x.name.startswith("_")}


def json_safe(value: Any) -> Any:
    """`value` in lists, dictionaries, text and finite numbers, with None for the other numbers."""
    if isinstance(value, Displayed):
        return value.to_dict()
    if is_dataclass(value):
        return json_safe(fields_of(value))
    if hasattr(value, "_asdict"):
        return json_safe(value._asdict())
    if isinstance(value, np.ndarray | np.generic):
        return json_safe(value.tolist())
    if isinstance(value, Mapping):
        return {name: json_safe(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(json_safe, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that nothing acts on them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def percent(share: float) -> str:
    """A confidence level, in full: 0.9999 is not "100%"."""
    return f"{100 * share:.12g}%"


def number(value: float, error: float = 0.0) -> str:
    """`value` down to the second digit of its error, or to six digits if it has none."""
    if not (math.isfinite(value) and _NOISE * abs(value) < error < math.inf):
        return f"{value + 0.0:.6g}"
    places = 1 - math.floor(math.log10(error))
    if abs(value) > 1e-6 * error:
        # −13 never becomes −10, nor 0.0004 zero: a reader would draw another conclusion.
        lead = -math.floor(math.log10(abs(value)))
        places = max(places, lead, min(lead + 2, 0))
    value = round(value, places) + 0.0  # Adding 0 turns −0 into 0.
    if -6 < places < 9:
        return f"{value:.{max(places, 0)}f}"
    return f"{value:.{math.floor(math.log10(abs(value))) + places}e}" if value else "0"


def measurement(value: float, stderr: float, interval: Sequence[float]) -> tuple[str, str, str]:
    """A value, its standard error and its interval, with the digits that they justify."""
    low, high = interval
    error = max(filter(math.isfinite, (stderr, (high - low) / 5)), default=0.0)
    ends = " to ".join(number(x, abs(x) / 100 if math.isnan(value) else error) for x in interval)
    if math.isinf(low) and math.isinf(high):
        ends = "unbounded"
    if math.isnan(value):
        return "not identified", "", ends
    spread = "0" if stderr <= _NOISE * abs(value) else number(stderr, stderr)
    return number(value, error), "" if math.isnan(stderr) else spread, ends


def as_text(blocks: Iterable[Block]) -> str:
    """Blocks for a terminal of 80 columns or a pipe. No cell is ever cut."""
    lines: list[str] = []
    for block in filter(None, blocks):
        item = isinstance(block, str) and block.startswith("- ")
        if lines and not item:
            lines.append("")
        lines += _table_lines(block) if isinstance(block, Table) else _wrap(block, "  " * item)
    return "\n".join(lines)


def as_html(blocks: Iterable[Block]) -> str:
    """Blocks as HTML, with all their text escaped."""
    parts = []
    for block in filter(None, blocks):
        if isinstance(block, Table):
            head = _html_row("th", block.header, block.align) if block.header else ""
            body = "".join(_html_row("td", row, block.align) for row in block.rows)
            parts.append(f"<table><thead>{head}</thead><tbody>{body}</tbody></table>")
        elif block.startswith("- "):
            parts.append(f"<ul><li>{_escape(block[2:])}</li></ul>")
        else:
            parts.append(f"<p>{_escape(block)}</p>")
    return "\n".join(parts).replace("</ul>\n<ul>", "")


def _wrap(text: str, indent: str) -> list[str]:
    return textwrap.wrap(
        printable(text),
        WIDTH,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _table_lines(table: Table) -> list[str]:
    """Aligned columns. A first cell that would push its row past the edge gets its own line."""
    rows = [list(map(printable, row)) for row in (table.header, *table.rows) if row]
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    room = WIDTH - sum(width + 2 for width in widths[1:])
    if room >= 8:
        widths[0] = max((_width(row[0]) for row in rows if _width(row[0]) <= room), default=0)
    lines = []
    for row in rows:
        if _width(row[0]) > widths[0]:
            lines.append(row[0])
            row[0] = ""
        cells = (
            f"{cell:{side}{width + len(cell) - _width(cell)}}"
            for cell, side, width in zip(row, table.align, widths, strict=True)
        )
        lines.append("  ".join(cells).rstrip())
    return lines


def _width(text: str) -> int:
    """The columns that `text` fills in a terminal."""
    if text.isascii():
        return len(text)
    spacing = (c for c in text if not unicodedata.combining(c))
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in spacing)


def _html_row(tag: str, row: Sequence[str], align: str) -> str:
    styles = {"<": "text-align:left", ">": "text-align:right;white-space:nowrap"}
    cells = (
        f'<{tag} style="{styles[side]}">{_escape(cell)}</{tag}>'
        for cell, side in zip(row, align, strict=True)
    )
    return f"<tr>{''.join(cells)}</tr>"


def _escape(text: str) -> str:
    return html.escape(printable(text))
