"""A tolerant CSV reader. Cells stay strings until a column is parsed as a type."""

import contextlib
import csv
import difflib
import io
import itertools
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import SupportsIndex

import numpy as np

from rlkit.arrays import Bools, Floats
from rlkit.errors import InputError
from rlkit.files.text import read_text

SEPARATORS = ",;\t|"
MAX_ROWS_ABOVE_HEADER = 100
_SENTINEL = "\uffff"
_TRUE_WORDS = {"1", "true", "yes", "y", "t", "x"}
_FALSE_WORDS = {"", "0", "false", "no", "n", "f"}
# In 1,234 or 1.234, the mark may be a thousands separator or a decimal mark.
_AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
# The fast path: numbers that have the same value in every locale.
_PLAIN_NUMBER = re.compile(rf"(?!{_AMBIGUOUS_NUMBER.pattern}$)-?\d{{1,15}}(\.\d+)?")
# By decimal mark: either thousands grouped by one other mark, or else an optional exponent.
_NUMBER_PATTERNS = {
    decimal: re.compile(
        rf"[+-]?[1-9]\d{{0,2}}([{group} '])\d{{3}}(\1\d{{3}})*([{decimal}]\d*)?"
        rf"|[+-]?(?=[{decimal}]?\d)\d*([{decimal}]\d*)?([eE][+-]?\d+)?"
    )
    for decimal, group in (".,", ",.")
}
_INVISIBLE = dict.fromkeys(map(ord, "\0\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}"))


def normalize_name(text: str) -> str:
    """Normalize whitespace and Unicode (NFKC), and remove zero-width characters."""
    if not text.isascii() or "\0" in text:
        text = unicodedata.normalize("NFKC", text).translate(_INVISIBLE)
    return " ".join(text.split())


@dataclass(frozen=True)
class CsvTable:
    path: Path
    separator: str
    lines: list[int]
    # An optional column that the file lacks is all blank.
    cells: dict[str, list[str]]
    numeric: Sequence[str]

    def __len__(self) -> int:
        return len(self.lines)

    def describe_location(self, row: SupportsIndex) -> str:
        return f"{self.path}, line {self.lines[row]}"

    def make_cell_error(self, row: SupportsIndex, column: str, reason: str) -> InputError:
        return InputError(
            f"{self.describe_location(row)}: {column} = '{self.cells[column][row]}' {reason}."
        )

    def get_texts(self, column: str) -> list[str]:
        cells = self.cells[column]
        if "" in cells:
            raise InputError(f"{self.describe_location(cells.index(''))}: {column} is empty.")
        return cells

    def parse_flags(self, column: str) -> Bools:
        cells = self.cells[column]
        flag_by_text = {}
        for text in dict.fromkeys(cells):
            word = re.sub(r"[.,]0+$", "", text.lower())
            if word not in _TRUE_WORDS | _FALSE_WORDS:
                raise self.make_cell_error(cells.index(text), column, "should be yes or no")
            flag_by_text[text] = word in _TRUE_WORDS
        return np.array([flag_by_text[text] for text in cells], bool)

    def parse_numbers(self, column: str, blank: float | None = None) -> Floats:
        """Parse a column. An empty cell has the value `blank`, or is an error if that is None."""
        cells = self.get_texts(column) if blank is None else self.cells[column]
        values = {"": blank}
        for text in dict.fromkeys(filter(None, cells)):
            try:
                values[text] = self._parse_number(text.replace("\N{MINUS SIGN}", "-"))
            except ValueError as error:
                raise self.make_cell_error(cells.index(text), column, str(error)) from None
        return np.array([values[text] for text in cells], float)

    def _parse_number(self, text: str) -> float:
        if _PLAIN_NUMBER.fullmatch(text):
            return float(text)
        marks = _find_decimal_marks(text)
        if not marks:
            raise ValueError("is not a number")
        if ambiguous := _AMBIGUOUS_NUMBER.fullmatch(text):
            conventional_mark = "," if self.separator == ";" else "."
            marks = self._unambiguous_marks or (
                {conventional_mark} if ambiguous[1] == conventional_mark else marks
            )
            if len(marks) > 1:
                raise ValueError(
                    "is ambiguous: its mark may separate thousands or decimals. "
                    f"Write {re.sub('[.,]', '', text)} or {text}0"
                )
        mark = min(marks)
        value = float(re.sub(rf"[^\d{mark}eE+-]", "", text).replace(mark, "."))
        if not math.isfinite(value):
            raise ValueError("is too large")
        return value

    @cached_property
    def _unambiguous_marks(self) -> set[str]:
        """The decimal marks of the file's unambiguous numbers."""
        texts = {text for column in self.numeric for text in self.cells[column]}
        readings = (_find_decimal_marks(text.replace("\N{MINUS SIGN}", "-")) for text in texts)
        return {marks.pop() for marks in readings if len(marks) == 1}


def _find_decimal_marks(text: str) -> set[str]:
    return {mark for mark, pattern in _NUMBER_PATTERNS.items() if pattern.fullmatch(text)}


def read_table(
    path: Path,
    required: Sequence[str],
    optional: Sequence[str] = (),
    numeric: Sequence[str] = (),
    lookalikes: Mapping[str, Sequence[str]] | None = None,
) -> CsvTable:
    """Read the named columns, in any order, and ignore the others.

    A column that resembles a missing optional column, or is in its `lookalikes`, is an error:
    ignoring it would silently give a wrong result.
    """
    text = read_text(path)
    separator, header, rows = _find_header(path, text, required)
    names = [_normalize_heading(cell) for cell in header]
    column_indices = {}
    for column in (*required, *optional):
        if names.count(_normalize_heading(column)) > 1:
            raise InputError(f"{path}: the column '{column}' appears twice.")
        if _normalize_heading(column) in names:
            column_indices[column] = names.index(_normalize_heading(column))
    others = {name: header[k] for k, name in enumerate(names) if k not in column_indices.values()}
    for column in set(optional) - column_indices.keys():
        similar_names = difflib.get_close_matches(_normalize_heading(column), others, cutoff=0.75)
        for name in similar_names + [
            name for name in (lookalikes or {}).get(column, ()) if name in others
        ]:
            raise InputError(
                f"{path}: is the column '{others[name]}' the {column}? If so, name it '{column}'. "
                f"If not, add an empty '{column}' column."
            )

    width = max(k for k, cell in enumerate(header) if cell) + 1
    lines = []
    cells: dict[str, list[str]] = {column: [] for column in column_indices}
    for line, row in rows:
        if row == header:
            continue
        if any(row[width:]) and len(row) > len(header):
            raise InputError(
                f"{path}, line {line}: {len(row)} cells under {len(header)} headings. "
                f"Put quotes around any cell that holds a '{separator}'."
            )
        lines.append(line)
        for column, column_index in column_indices.items():
            cells[column].append(row[column_index] if column_index < len(row) else "")
    if not lines:
        raise InputError(f"{path} has no rows under its header.")
    blanks = {column: [""] * len(lines) for column in optional}
    return CsvTable(path, separator, lines, blanks | cells, numeric)


Rows = Iterator[tuple[int, list[str]]]


def _find_header(path: Path, text: str, required: Sequence[str]) -> tuple[str, list[str], Rows]:
    expected = {_normalize_heading(column) for column in required}
    candidates = []
    best_match: set[str] = set()
    for separator in SEPARATORS:
        if len(expected) > 1 and separator not in text and separator != ",":
            continue
        rows = _iter_rows(path, text, separator)
        # With the wrong separator, the quotes may not parse.
        with contextlib.suppress(InputError):
            for _, row in itertools.islice(rows, MAX_ROWS_ABOVE_HEADER):
                present = expected.intersection(map(_normalize_heading, row))
                best_match = max(best_match, present, key=len)
                if present == expected:
                    candidates.append((separator, row, rows))
                    break
    if not candidates:
        missing = ", ".join(
            column for column in required if _normalize_heading(column) not in best_match
        )
        raise InputError(
            f"{path}: no header row has the columns {', '.join(required)}. Missing: {missing}."
        )
    # A single heading matches every separator. Prefer the tab, which does not split 3,4.
    return max(candidates, key=lambda each: (len(each[1]), each[0] == "\t"))


def _iter_rows(path: Path, text: str, separator: str) -> Rows:
    """Yield the line number and cells of each non-empty row."""
    # An unclosed quote consumes the sentinel line, which is how it is detected.
    lines = itertools.chain(io.StringIO(text), [_SENTINEL])
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 1
    with contextlib.suppress(csv.Error):
        for row in reader:
            if row == [_SENTINEL]:
                return
            if row and row[-1].endswith(_SENTINEL):
                break
            cells = [normalize_name(cell) for cell in row]
            if any(cell.strip(SEPARATORS) for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    raise InputError(f"{path}, line {line}: a quote opens here and is never closed.")


def _normalize_heading(heading: str) -> str:
    return re.sub(r"[\s_()\[\]-]", "", heading.casefold())
