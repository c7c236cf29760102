"""CSV and TSV as spreadsheets save them: any usual separator, and perhaps a title above the header."""

import csv
from collections.abc import Collection, Iterator
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any, TextIO

from harness.data.rows import MAX_ROW_SIZE, BadRowError, Place, Row, Warn, too_large
from harness.data.text_files import numbered_lines
from harness.errors import UserError

SEPARATORS = ",;\t|"
HEADER_SEARCH_LINES = 30


def read_csv(text: TextIO, file: Path, known_columns: Collection[str], warn: Warn) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_SIZE)
    lines = (line for _, line in numbered_lines(text, file))
    opening = list(islice(lines, HEADER_SEARCH_LINES))
    if not opening:
        return
    separator, skipped = _find_header(opening, file, known_columns)
    if any(line.strip(SEPARATORS + " \r\n") for line in opening[:skipped]):
        warn(f"has its header on line {skipped + 1}; what stands above that is left out")
    # Where the header has spaces after its separators, so have the rows, and they are not part of the text.
    is_spaced = opening[skipped].count(f"{separator} ") == opening[skipped].count(separator) > 0
    reader = csv.reader(chain(opening[skipped:], lines), delimiter=separator, skipinitialspace=is_spaced, strict=True)
    records = _records(reader, file, skipped)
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
    """The separator, and the first line with two known names. Failing that, the one most like a header."""

    def merit(candidate: tuple[str, int]) -> tuple[int, int]:
        cells = next(csv.reader([opening[candidate[1]]], delimiter=candidate[0], skipinitialspace=True))
        names = {cell.strip().lower() for cell in cells} - {""}
        # Prose splits at commas too, but into pieces that are longer than names.
        short = sum(len(name) < 40 and name.count(" ") < 3 for name in names)
        known = sum(name in known_columns for name in names)
        return min(known, 2), short if known < 2 else 0

    quotes_above = accumulate((line.count('"') for line in opening), initial=0)
    outside_cells = [line for line, quotes in zip(range(len(opening)), quotes_above, strict=False) if quotes % 2 == 0]
    separators = "\t" + SEPARATORS if ".tsv" in file.name.lower() else SEPARATORS
    return max(((separator, line) for line in outside_cells for separator in separators), key=merit)


def _records(reader: Any, file: Path, skipped: int) -> Iterator[tuple[Place, list[str]]]:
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
