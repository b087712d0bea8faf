"""The CSV and TSV reader. Every cell is read as text, with no type inference."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, dropwhile, islice
from pathlib import Path

from pipeline.data import limits
from pipeline.data.readers import RawRows, grid
from pipeline.utils.errors import UserError
from pipeline.utils.text_files import read_lines

Dialect = tuple[str, bool]
"""The `delimiter` and `skipinitialspace` of `csv.reader`."""

_DELIMITERS = ",;\t|"
_BLANK_CHARACTERS = f'{_DELIMITERS}" \n'
_NO_DELIMITER = "\x1f"  # For a file with one column.
_QUOTED_TEXT = r'"(?:[^"]++|"")*+"'
_QUOTED_CELL = re.compile(rf'(?<![^{_DELIMITERS} \n])"((?:[^"]++|"")*+)"?')


def _read_bounded_lines(path: Path, encoding: str) -> Iterator[str]:
    last_text_line = 0
    for line_number, line in enumerate(read_lines(path, encoding, limits.MAX_CHARACTERS + 1), 1):
        if len(line) > limits.MAX_CHARACTERS:
            raise limits.build_length_error(f"{path}, line {line_number}")
        if line.strip(_BLANK_CHARACTERS):
            last_text_line = line_number
        elif line_number - last_text_line > (limit := limits.MAX_CONSECUTIVE_BLANK_LINES):
            raise UserError(f"{path}, line {last_text_line + 1}: over the limit of {limit:,} consecutive blank lines.")
        yield line


def _mask_quoted_cell(match: re.Match[str]) -> str:
    """Remove the quotes, and mask a cell that contains a delimiter or a newline, since it could resemble a header."""
    return re.sub(r".+", "x", match[1]) if re.search(f"[{_DELIMITERS}\n]", match[1]) else match[1]


def _sniff_dialect(header: str, body: str) -> Dialect:
    """Only the header is sniffed: the commas and apostrophes of prose would mislead the sniffer."""
    sniffer = csv.Sniffer()
    sniffer.preferred = sorted(_DELIMITERS, key=header.count, reverse=True)
    try:
        dialect = sniffer.sniff(header[:2000].replace("'", ""), _DELIMITERS)
    except csv.Error:
        return _NO_DELIMITER, False
    # A space after the delimiter is padding only if the first row has it too. Otherwise it belongs to the cell.
    # Quoted cells are skipped, since a writer that pads may omit the space before a quote.
    delimiter = re.escape(dialect.delimiter)
    padded_row = rf"(?>{_QUOTED_TEXT}|[^{delimiter}\n]*)(?:{delimiter}{_QUOTED_TEXT})*+{delimiter} "
    return dialect.delimiter, dialect.skipinitialspace and bool(re.match(padded_row, body))


def _parse_lines(path: Path, lines: Iterable[str], offset: int, dialect: Dialect) -> Iterator[tuple[str, grid.Cells]]:
    """Yield the location and the cells of each row, skipping the first `offset` lines."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_CHARACTERS))
    reader = csv.reader(islice(lines, offset, None), strict=True, delimiter=dialect[0], skipinitialspace=dialect[1])
    line_number = offset + 1
    try:
        for cells in reader:
            yield f"line {line_number}", cells
            line_number = offset + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise limits.build_length_error(f"{path}, line {line_number}", "A quote may be unclosed.") from None
        raise UserError(
            f"{path}, line {line_number}: a cell opens with a quote that does not close at its end. "
            'Put quotes around the whole cell, and double those inside it ("").'
        ) from None


def read_csv_rows(path: Path, encoding: str, is_field: grid.IsField) -> RawRows:
    lines = _read_bounded_lines(path, encoding)
    top_lines = list(islice(lines, grid.HEADER_SEARCH_ROWS))
    if not "".join(top_lines).strip(_BLANK_CHARACTERS):
        return
    masked_lines = _QUOTED_CELL.sub(_mask_quoted_cell, "".join(top_lines)).split("\n")
    header_index = grid.find_header_index([re.split(f"[{_DELIMITERS}]", line) for line in masked_lines], is_field)
    body_lines = dropwhile(lambda line: not line.strip(f"{_DELIMITERS} \n"), top_lines[header_index + 1 :])
    dialect = _sniff_dialect(masked_lines[header_index], "".join(body_lines))
    rows = _parse_lines(path, chain(top_lines, lines), header_index, dialect)
    yield from grid.read_grid_rows(next(rows)[1], rows, is_delimited=True)
