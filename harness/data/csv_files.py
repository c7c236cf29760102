"""CSV and TSV as spreadsheets save them: any usual separator, and perhaps a title above the header."""

import csv
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from harness.data.rows import MAX_ROW_SIZE, BadRowError, Place, Row, too_large
from harness.data.text_files import numbered_lines
from harness.errors import UserError

SEPARATORS = ",;\t|"
HEADER_SEARCH_LINES = 30


def read_csv(text: TextIO, file: Path, known_columns: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_SIZE)
    lines = (line for _, line in numbered_lines(text, file))
    opening = list(islice(lines, HEADER_SEARCH_LINES))
    if not opening:
        return
    separator, skipped = _find_header(opening, file, known_columns)
    records = _records(chain(opening[skipped:], lines), separator, file, skipped)
    place, first = next(records)
    header = [name.strip().lstrip("\ufeff") for name in first]
    _check_unique(header, place, known_columns)
    for place, cells in records:
        if any(cell.strip() for cell in cells[len(header) :]):
            problem = f"{len(cells)} cells under {len(header)} column names. Quote text that holds {separator!r}"
            yield Row(place, BadRowError(None, problem))
        elif cells != first:  # the header again, where files were joined
            yield Row(place, {name: cell for name, cell in zip(header, chain(cells, [""] * len(header))) if name})  # noqa: B905


def _find_header(opening: list[str], file: Path, known_columns: Collection[str]) -> tuple[str, int]:
    """The separator and the line that give the most known column names, or failing that the most cells."""

    def merit(candidate: tuple[str, int]) -> tuple[int, int]:
        cells = next(csv.reader([opening[candidate[1]]], delimiter=candidate[0], skipinitialspace=True))
        names = {cell.strip().lower() for cell in cells} - {""}
        known = sum(name in known_columns for name in names)
        # Prose splits at commas too, but into pieces that are longer than names.
        return known, sum(len(name) < 40 and name.count(" ") < 3 for name in names) if not known else 0

    separators = "\t" + SEPARATORS if ".tsv" in file.name.lower() else SEPARATORS
    return max(((separator, line) for line in range(len(opening)) for separator in separators), key=merit)


def _records(lines: Iterator[str], separator: str, file: Path, skipped: int) -> Iterator[tuple[Place, list[str]]]:
    reader = csv.reader(lines, delimiter=separator, strict=True)
    while True:
        place = Place(file, skipped + reader.line_num + 1)
        try:
            yield place, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(place) from None
            remedy = 'A cell that starts with " must end with ", and have the quotes inside it doubled.'
            raise UserError(f"{place}: unbalanced quotes ({error}). {remedy}") from None


def _check_unique(header: list[str], place: Place, known_columns: Collection[str]) -> None:
    names = [name.lower() for name in header]
    for name in known_columns:
        if names.count(name) > 1:
            raise UserError(f"{place}: two columns are named '{name}'. Rename one.")
