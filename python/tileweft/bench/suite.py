"""Reads a list of shapes from a CSV file, as people and spreadsheets save them."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).with_name("suites").glob("*.csv"))}
_DELIMITERS = ",;\t|"
_NO = ("0", "0.0", "0,0", "false", "no", "n")
_YES = ("1", "1.0", "1,0", "true", "yes", "y")
_LARGEST = 2**31 - 2**16


class SuiteError(ValueError):
    """The file cannot be read as a suite. The message says where and why."""


@dataclass(frozen=True)
class Columns:
    """Those that describe one family's cases. A case's `sizes` are its values for them, with flags as 0 or 1."""

    sizes: tuple[str, ...]
    flags: tuple[str, ...] = ()
    may_be_zero: tuple[str, ...] = ()


@dataclass(frozen=True)
class Case:
    name: str
    sizes: tuple[int, ...]

    @property
    def shape(self) -> str:
        return "x".join(map(str, self.sizes))

    @property
    def label(self) -> str:
        return f"{self.name} {self.shape}".strip()


def _decode(data: bytes) -> str:
    if data.startswith(b"PK\x03\x04"):
        raise SuiteError("it is a workbook; save it as CSV")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Those that hold anything, numbered as a spreadsheet shows them."""
    reader = csv.reader(io.StringIO(text.replace("\0", ""), newline=""), delimiter=delimiter, skipinitialspace=True)
    for number, row in enumerate(reader, start=1):
        cells = [cell.strip(" \t\r\n\xa0\ufeff\u200b\x1a") for cell in row]
        if any(cells) and not (cells[0].startswith("#") and not any(cell.isdigit() for cell in cells)):
            yield number, cells


def _size(cell: str, place: str, least: int = 1) -> int:
    """A whole number, perhaps with its thousands grouped or with a fraction of zeros."""
    grouped = re.fullmatch(r"[1-9]\d{0,2}([,' \xa0\u202f\u2019])\d{3}(?:\1\d{3})*(?:[.,]00?)?", cell)
    digits = cell.replace(grouped[1], "") if grouped else cell
    # 4.000 is four to some people and four thousand to others, so it is not taken.
    whole = re.fullmatch(r"\+?([0-9]{1,12})(?:[.,](?:0{1,2}|0{4,}))?", digits)
    if whole is None or not least <= int(whole[1]) <= _LARGEST:
        raise SuiteError(f"{place} is {cell!r}, but must be a whole number from {least} to {_LARGEST}, such as 4096")
    return int(whole[1])


def _flag(cell: str, place: str) -> int:
    if cell.lower() not in _NO + _YES:
        raise SuiteError(f"{place} is {cell!r}, but must be 0 or 1, or true or false")
    return int(cell.lower() in _YES)


def _key(cell: str) -> str:
    """A heading, in any case, with spaces or hyphens for underscores."""
    return re.sub(r"[\s-]+", "_", cell.lower())


def _cases(rows: Iterator[tuple[int, list[str]]], header: list[str], columns: Columns) -> list[Case]:
    readers: dict[str, Callable[[str, str], int]] = dict.fromkeys(columns.sizes, _size)
    readers |= dict.fromkeys(columns.flags, _flag) | dict.fromkeys(columns.may_be_zero, partial(_size, least=0))
    for column in ("name", *readers):
        if header.count(column) > 1:
            raise SuiteError(f"it has two columns called {column}")
    cases = []
    for number, row in rows:
        if [_key(cell) for cell in row] == header or row[0].lower() in ("total", "grand total"):
            continue
        if any(row[len(header) :]):
            raise SuiteError(f"row {number} has {len(row)} cells, but the header has {len(header)}")
        cells = dict(zip(header, row, strict=False))
        sizes = tuple(read(cells.get(column, ""), f"row {number}, column {column}") for column, read in readers.items())
        cases.append(Case(" ".join(cells.get("name", "").split()), sizes))
    if not cases:
        raise SuiteError("it has a header but no shapes")
    return cases


def read_suite(path: Path, families: Sequence[Columns]) -> tuple[Columns, list[Case]]:
    """The header is the first row that names all of a family's columns. `name` is optional, and others are ignored."""
    try:
        text = _decode(path.read_bytes())
        for delimiter in _DELIMITERS:
            rows = _rows(text, delimiter)
            for _, row in rows:
                header = [_key(cell) for cell in row]
                for columns in families:
                    if {*columns.sizes, *columns.flags} <= set(header):
                        return columns, _cases(rows, header, columns)
        lists = [", ".join(columns.sizes + columns.flags) for columns in families]
        raise SuiteError(f"no row names the columns {'; or '.join(lists)}")
    except OSError as error:
        raise SuiteError(f"cannot read {path}: {error.strerror}; --help lists the built-in suites") from None
    except (SuiteError, csv.Error) as error:
        raise SuiteError(f"{path}: {error}") from None
