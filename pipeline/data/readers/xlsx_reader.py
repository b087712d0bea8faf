"""The Excel reader. A cell is read as the text that Excel displays, where its number format determines that."""

import re
import warnings
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path

import openpyxl
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.utils import column_index_from_string
from openpyxl.utils.escape import unescape
from openpyxl.worksheet.worksheet import Worksheet

from pipeline.data import limits
from pipeline.data.readers import RawRows, grid
from pipeline.data.records import InvalidRowError, WrittenNumber
from pipeline.utils.errors import UserError, get_first_line

SparseRows = Iterator[tuple[int, dict[int, object]]]
"""The number of each non-empty row, and its non-empty cells by column number."""

_CORRUPT_FILE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, ValueError, SyntaxError, TypeError)
_MERGED_RANGE = re.compile(rb'mergeCell ref="([A-Z]{1,3})(\d+):[A-Z]+(\d+)"')


def _load_workbook(path: Path, read_only: bool = True, data_only: bool = False) -> openpyxl.Workbook:
    with warnings.catch_warnings(action="ignore"):  # They concern styles and extensions, which are not read.
        return openpyxl.load_workbook(path, read_only=read_only, data_only=data_only)


def _format_cell(cell: ReadOnlyCell, is_formula: bool) -> object:
    """For a formula, `cell` holds the cached result. A date, or a number in any other format, is not text."""
    value = cell.value
    if value is None:
        return InvalidRowError("a cell is a formula with no saved result") if is_formula else ""
    if cell.data_type == "e":
        return InvalidRowError("a cell holds an Excel error")
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if cell.number_format in ("General", "@"):
            return f"{value:.15g}"
        if digits := re.fullmatch(r"0+(?:\.(0+))?", cell.number_format):
            return f"{value:0{len(digits[0]) + (value < 0)}.{len(digits[1] or '')}f}"
        return WrittenNumber(value, text=None)
    return value


def _parse_stored_cells(sheet: Worksheet, data_only: bool) -> Iterator[list[ReadOnlyCell]]:
    """Yield only the rows and cells that the file stores, through openpyxl's private parser."""
    from openpyxl.worksheet._reader import WorkSheetParser

    date_settings = (sheet.parent.epoch, sheet.parent._date_formats, sheet.parent._timedelta_formats)
    with sheet._get_source() as xml:
        for _, cells in WorkSheetParser(xml, sheet._shared_strings, data_only, *date_settings).parse():
            yield [ReadOnlyCell(sheet, **cell) for cell in cells]


def _iter_cell_rows(path: Path, sheet: Worksheet, data_only: bool) -> Iterator[Sequence[ReadOnlyCell]]:
    """`iter_rows` is only the fallback, because it pads a sparse sheet up to 16,384 columns and 1,048,576 rows."""
    rows = _parse_stored_cells(sheet, data_only)
    try:
        yield next(rows, [])
    except (ImportError, AttributeError, TypeError):  # The private API has changed.
        with closing(_load_workbook(path, data_only=data_only)) as workbook:
            workbook[sheet.title].reset_dimensions()  # Some writers store wrong dimensions.
            yield from workbook[sheet.title].iter_rows()
    else:
        yield from rows


def _find_merged_ranges(path: Path, sheet: Worksheet) -> dict[int, dict[int, int]]:
    """Return `{first row: {column: last row}}`. The public API lists merged cells only after loading every cell."""
    ranges: dict[int, dict[int, int]] = defaultdict(dict)
    try:
        with sheet._get_source() as xml:
            overlap = b""
            while block := xml.read(2**20):
                for column, first_row, last_row in _MERGED_RANGE.findall(overlap + block):
                    ranges[int(first_row)][column_index_from_string(column.decode())] = int(last_row)
                overlap = block[-100:]
    except (AttributeError, TypeError):  # The private API has changed.
        for cell_range in _load_workbook(path, read_only=False)[sheet.title].merged_cells.ranges:
            ranges[cell_range.min_row][cell_range.min_col] = cell_range.max_row
    return ranges


def _read_sparse_rows(path: Path, sheet: Worksheet) -> SparseRows:
    result_rows = _iter_cell_rows(path, sheet, data_only=True)
    formula_rows = _iter_cell_rows(path, sheet, data_only=False)
    for result_cells, formula_cells in zip(result_rows, formula_rows, strict=True):
        values = {}
        for cell, formula_cell in zip(result_cells, formula_cells, strict=True):
            if (value := _format_cell(cell, is_formula=formula_cell.data_type == "f")) != "":
                values[cell.column] = value
                row_number = cell.row
        if values:
            yield row_number, values


def _fill_merged_cells(rows: SparseRows, merged_ranges: dict[int, dict[int, int]]) -> SparseRows:
    """Repeat the value of a vertically merged cell in each of its rows."""
    open_ranges: dict[int, tuple[object, int]] = {}  # The value and the last row, by column.
    for row_number, values in rows:
        open_ranges = {column: entry for column, entry in open_ranges.items() if entry[1] >= row_number}
        for column, last_row in merged_ranges.get(row_number, {}).items():
            if column in values:
                open_ranges[column] = (values[column], last_row)
        yield row_number, values | {column: value for column, (value, _) in open_ranges.items()}


def _read_sheet(path: Path, sheet: Worksheet, is_field: grid.IsField) -> RawRows:
    """Read only the columns that have a name in the header row."""
    top_rows = _read_top_rows(path, sheet)
    if not top_rows:
        return iter(())
    header_index = grid.find_header_index([list(row.values()) for row in top_rows], is_field)
    header = top_rows[header_index]
    rows = _fill_merged_cells(_read_sparse_rows(path, sheet), _find_merged_ranges(path, sheet))
    body = ((f"row {number}", [values.get(column, "") for column in header]) for number, values in rows)
    return grid.read_grid_rows(list(header.values()), islice(body, header_index + 1, None), is_delimited=False)


def _read_top_rows(path: Path, sheet: Worksheet) -> list[dict[int, object]]:
    return [values for _, values in islice(_read_sparse_rows(path, sheet), grid.HEADER_SEARCH_ROWS)]


def _detect_data_sheet(path: Path, workbook: openpyxl.Workbook, is_field: grid.IsField) -> str:
    """Return the name of the only visible sheet with known field names. Other sheets hold notes or lookup lists."""
    field_counts = {}
    for sheet in workbook.worksheets:
        if sheet.sheet_state == "visible":
            counts = [grid.count_known_fields(list(row.values()), is_field) for row in _read_top_rows(path, sheet)]
            field_counts[sheet.title] = max(counts, default=-1)
    names = [name for name, count in field_counts.items() if count >= min(2, max(field_counts.values()))]
    if len(names) != 1:
        raise UserError(f"{path} has the sheets {', '.join(names)}. Choose one with `sheet` (--sheet).")
    return names[0]


def read_xlsx_rows(path: Path, sheet_name: str | None, is_field: grid.IsField) -> RawRows:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > limits.MAX_WORKBOOK_BYTES:
                raise UserError(f"{path} unzips to over the limit of {limits.MAX_WORKBOOK_BYTES:,} bytes. Use CSV.")
        with closing(_load_workbook(path)) as workbook:
            if sheet_name is not None and sheet_name not in workbook.sheetnames:
                raise UserError(f"{path} has no sheet {sheet_name}. Its sheets: {', '.join(workbook.sheetnames)}.")
            yield from _read_sheet(path, workbook[sheet_name or _detect_data_sheet(path, workbook, is_field)], is_field)
    except _CORRUPT_FILE_ERRORS as error:
        raise UserError(f"{path} is corrupt, encrypted or not an xlsx file: {get_first_line(error)}") from error
