"""Reads the user's own text and tables, as editors and spreadsheets save them."""

import codecs
import csv
import io
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

DELIMITERS = ("\t", ";", ",", "|", " ")
LINES_SAMPLED = 200
MARKED_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
MISSING = {"", "na", "n/a", "#n/a", "nan", "null"}


class BadFile(Exception):
    """Its message names the file, and says what to change."""


def read_text(path: Path) -> str:
    """The file's text, with Unix line ends. It may be Unicode or Windows-1252."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise BadFile(f"cannot read {path}: {error.strerror}") from None
    marked = [encoding for mark, encoding in MARKED_ENCODINGS.items() if data.startswith(mark)]
    for encoding in marked[:1] or ["utf-8", "cp1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return unicodedata.normalize("NFC", re.sub(r"\r*\n|\r", "\n", text).replace("\ufeff", ""))
    raise BadFile(f"{path} is not text; save it as plain text or CSV, in UTF-8")


@dataclass(frozen=True)
class Sheet:
    path: Path
    header: list[str]  # In a file that has none, "1", "2" and so on.
    rows: dict[int, list[str]]  # By line number. Each is as long as the header.

    def column(self, flag: str, given: str | None, usual_names: Sequence[str], fallback: int | None) -> int:
        """The column that `given` names or numbers; without it, one with a usual name, or else `fallback`."""
        keys = [_key(name) for name in self.header]
        for name in [given] if given else usual_names:
            if keys.count(_key(name)) == 1:
                return keys.index(_key(name))
        if given and given.isdecimal() and 1 <= int(given) <= len(keys):
            return int(given) - 1
        if given or fallback is None:
            raise BadFile(f"{self.path}: give {flag} the name or number of one of {', '.join(self.header)}")
        return fallback

    def categories(self, column: int) -> tuple[list[str], np.ndarray]:
        """The column's distinct values in order, and each row's index among them."""
        for line, row in self.rows.items():
            if row[column].casefold() in MISSING:
                raise self._bad_cell(line, column, "is missing; fill it in or remove the row")
        # A spreadsheet may write the same id as 7 and as 7.0.
        cells = [re.sub(r"^(\d+)[.,]0+$", r"\1", row[column]) for row in self.rows.values()]
        names, indices = np.unique(cells, return_inverse=True)
        return names.tolist(), indices

    def is_text(self, column: int) -> bool:
        return not any(re.match(r"\W*\d", row[column]) for row in self.rows.values())

    def numbers(self, column: int) -> np.ndarray:
        """The column as float32. A comma is taken as the decimal mark only where it cannot group thousands."""
        cells = {line: row[column] for line, row in self.rows.items()}
        with_comma = [cell for cell in cells.values() if "," in cell]
        may_group = all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell) for cell in with_comma)
        comma_is_decimal = not may_group and not any("." in cell for cell in cells.values())
        values = []
        for line, cell in cells.items():
            value = _number(cell)
            if value is None:
                raise self._bad_cell(line, column, "is not a number; correct it or remove the row")
            if "," in cell and not comma_is_decimal:
                raise self._bad_cell(line, column, "is ambiguous; use a decimal point, and no thousands mark")
            values.append(value)
        return np.array(values, np.float32)

    def _bad_cell(self, line: int, column: int, problem: str) -> BadFile:
        return BadFile(f"{self.path}, line {line}, column {self.header[column]}: {self.rows[line][column]!r} {problem}")


def read_sheet(path: Path) -> Sheet:
    """A delimited file, with or without a header. Titles above it, comments and empty rows are passed over."""
    text = re.sub(r"\Asep=.\n", "\n", read_text(path)).replace("::", "\t")  # Excel's hint, and MovieLens's delimiter.
    sample = "\n".join(text.split("\n", LINES_SAMPLED)[:LINES_SAMPLED])
    # The first that divides most lines alike. The later ones also occur inside cells.
    alike = {each: _usual_width(_split(path, sample, each))[1] for each in DELIMITERS}
    delimiter = next(each for each in DELIMITERS if alike[each] >= 0.6 * max(alike.values()))
    rows = _split(path, text, delimiter)
    used = {index for row in rows.values() if _filled(row) > 1 for index, cell in enumerate(row) if cell}
    if len(used) < 2:
        raise BadFile(f"{path} holds no table; it needs columns that commas, semicolons or tabs divide")
    rows = {line: [row[index] for index in sorted(used) if index < len(row)] for line, row in rows.items()}
    width, _ = _usual_width(rows)
    # One cell of a header may be empty: pandas and R leave that of their row numbers so.
    first = next((line for line, row in rows.items() if len(row) == width and _filled(row) >= max(width - 1, 2)), 0)
    if not first:
        raise BadFile(f"{path} has no row in which all {width} columns are filled")
    rows = {line: row for line, row in rows.items() if line >= first}
    for line, row in rows.items():
        if len(row) != width:
            raise BadFile(f"{path}, line {line}: found {len(row)} cells, but the other rows have {width}")
    last_line, last = list(rows.items())[-1]
    if _key(last[0]) in ("total", "grandtotal", "sum") and sum(row[0] == last[0] for row in rows.values()) == 1:
        raise BadFile(f"{path}, line {last_line}: this looks like a row of totals; remove it")
    return _with_header(path, rows)


def _with_header(path: Path, rows: dict[int, list[str]]) -> Sheet:
    """The first row is a header if it has words where the others have numbers."""
    top, *below = rows.values()
    if not below:
        raise BadFile(f"{path} has only one row")
    numeric = [index for index in range(len(top)) if _mostly_numbers([row[index] for row in below[:LINES_SAMPLED]])]
    if all(_number(top[index]) is not None for index in numeric):
        return Sheet(path, [str(index + 1) for index in range(len(top))], rows)
    if below[0] != top and len(numeric) > 1 and all(_number(below[0][index]) is None for index in numeric):
        raise BadFile(f"{path}, line {list(rows)[1]}: this looks like a second header; keep only one")
    named = [index for index, name in enumerate(top) if name]
    body = {line: [row[index] for index in named] for line, row in rows.items() if row != top}
    return Sheet(path, [top[index] for index in named], body)


def _mostly_numbers(cells: list[str]) -> bool:
    return 2 * sum(_number(cell) is not None for cell in cells) >= len(cells)


def _split(path: Path, text: str, delimiter: str) -> dict[int, list[str]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise BadFile(f"{path}, line {reader.line_num}: {error}; look for a quote that is not closed") from None
    return {line: row for line, row in rows if any(row) and not row[0].startswith("# ")}


def _usual_width(rows: dict[int, list[str]]) -> tuple[int, int]:
    """The commonest number of cells above one, and how many rows have it."""
    widths = Counter(len(row) for row in rows.values() if len(row) > 1)
    return widths.most_common(1)[0] if widths else (0, 0)


def _filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def _number(cell: str) -> float | None:
    try:
        value = float(unicodedata.normalize("NFKC", cell).replace(",", ".").replace("−", "-"))
    except ValueError:
        return None
    return value if math.isfinite(value) else None
