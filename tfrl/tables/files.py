"""Reads CSV, Parquet and Arrow files. Arrow is only ever given an open file, so it never reaches a network itself."""

import csv
import fnmatch
import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from tfrl.errors import DataError
from tfrl.storage.paths import AnyPath, PathLike, files_in, locate, read_bytes

_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet", ".pq", ".arrow", ".feather")
_SEPARATORS = ",;\t|"
_BLANK = _SEPARATORS + ' "\r'
_HEAD_BYTES = 2**20
# A key of a field's metadata: its text comes from a file that has no types, and may stand for numbers. The value is
# that file's separator.
UNTYPED = b"untyped"
PENDING = "reward_pending"  # A column that says which rows count, and so is read whichever others are.


def holds_tables(place: AnyPath) -> bool:
    """Whether the name of `place` is a table's or a pattern, or it is a folder with tables."""
    return bool(_files(place)) if place.is_dir() else _is_table(place.name) or "*" in place.name


def read_files(paths: Sequence[PathLike], only: Collection[object] | None = None) -> pa.Table:
    """The rows of all files, one after another.

    Args:
        paths: Each is a file, a folder of files, or a pattern with `*` in its last part.
        only: The columns to read, or None for all. A file that lacks one is read whole, so that an error can list it.
    """
    tables: dict[AnyPath, pa.Table] = {}
    for place in map(locate, paths):
        if not (files := _files(place)):
            problem = "it has no CSV or Parquet file" if place.exists() else "it does not exist"
            raise DataError(f"There is no table at {str(place)!r}: {problem}.")
        for file, parts in files.items():
            # Spark and the like write a column's value in a folder's name, as in region=north/part-0.parquet.
            in_path = dict(part.split("=", 1) for part in parts if "=" in part)
            table = _read(file, None if only is None else set(only) - in_path.keys())
            for name in sorted(in_path.keys() - set(table.column_names)):
                table = table.append_column(_text_field(name), pa.repeat(in_path[name], len(table)))
            tables[file] = table
    first, names = next((file, set(table.column_names)) for file, table in tables.items())
    for file, table in tables.items():
        if odd := names ^ set(table.column_names):
            raise DataError(f"Of {first} and {file}, only one has the column {min(odd)!r}.")
    try:
        return tables[first] if len(tables) == 1 else pa.concat_tables(tables.values(), promote_options="permissive")
    except pa.ArrowException as error:
        raise DataError(f"The files beside {first} differ in their columns' types: {error}") from None


def _is_table(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES) and not any(part.startswith((".", "_")) for part in name.split("/"))


def _files(place: AnyPath) -> dict[AnyPath, list[str]]:
    """The files that `place` stands for, each with the folders between the two."""
    if place.is_dir():
        return {place / name: name.split("/")[:-1] for name in sorted(files_in(place)) if _is_table(name)}
    if place.exists():
        return {place: []}
    beside = sorted(map(str, place.parent.iterdir())) if "*" in place.name and place.parent.is_dir() else []
    pattern = place.name.replace("[", "[[]").replace("?", "[?]")
    return {file: [] for file in map(locate, beside) if fnmatch.fnmatchcase(file.name, pattern)}


def _read(file: AnyPath, only: set[object] | None) -> pa.Table:
    try:
        # Parquet is read from its end, and a remote file cannot seek.
        content = pa.memory_map(str(file)).read_buffer() if isinstance(file, Path) else pa.py_buffer(read_bytes(file))
        start = content[:6].to_pybytes()
        if start.startswith(b"PAR1"):
            parquet = pa.parquet.ParquetFile(pa.BufferReader(content))
            return parquet.read(_chosen(parquet.schema_arrow.names, only))
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise ValueError("It is a workbook or a zip file. Save or unpack the table as CSV.")
        if start == b"ARROW1":
            return pa.ipc.open_file(pa.py_buffer(content.to_pybytes())).read_all()  # Or it would keep the file mapped.
        return _read_csv(content, "gzip" if start.startswith(b"\x1f\x8b") else None, only)
    except (pa.ArrowException, OSError, ValueError, csv.Error) as error:
        cause = "It is not in UTF-8. Save it as that." if "UTF8" in str(error) else str(error)
        raise DataError(f"{file} cannot be read as a CSV or Parquet file. {ascii(cause)[1:-1]:.500}") from error


def _chosen(names: list[str], only: set[object] | None) -> list[str] | None:
    chosen = [name for name in names if only is not None and name in only]
    if not (only and len(chosen) == len(set(chosen)) == len(only)):
        return None
    return chosen + [name for name in names if name == PENDING and name not in only]


def _text_field(name: str, separator: str = "") -> pa.Field:
    return pa.field(name, pa.string(), metadata={UNTYPED: separator})


def _read_csv(content: pa.Buffer, compression: str | None, only: set[object] | None) -> pa.Table:
    """Every column as text. Arrow would guess types from the first rows, and make 7 of the id 007."""
    head = pa.input_stream(content, compression).read(_HEAD_BYTES)
    encoding = json.detect_encoding(head).removesuffix("-sig")
    lines = re.split("\r\n|\r|\n", head.decode(encoding, "replace").removeprefix("\ufeff"))
    skipped = next((n for n, line in enumerate(lines) if line.strip(_BLANK) and not line.startswith("sep=")), None)
    if skipped is None:
        raise ValueError("It is empty.")
    header = lines[skipped]
    separator = max(_SEPARATORS, key=lambda each: len(next(csv.reader([header], delimiter=each))))
    names = [name.strip(' "') for name in next(csv.reader([header], delimiter=separator))]
    if "\N{REPLACEMENT CHARACTER}" in header:
        raise ValueError("Its header is not UTF8.")
    misfits = []

    def on_misfit(row: pa.csv.InvalidRow) -> str:
        misfits.extend([row] * bool(row.text.strip(_BLANK)))
        return "error" if misfits else "skip"

    try:
        table = pa.csv.read_csv(
            pa.input_stream(content, compression),
            pa.csv.ReadOptions(column_names=names, skip_rows=skipped + 1, encoding=encoding, use_threads=False),
            pa.csv.ParseOptions(delimiter=separator, newlines_in_values=True, invalid_row_handler=on_misfit),
            pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), include_columns=_chosen(names, only)),
        )
    except pa.ArrowInvalid:
        if not misfits:
            raise
        raise ValueError(
            f"Its header, {header:.80}, has {len(names)} fields, but the line {misfits[0].text:.80} has "
            f"{misfits[0].actual_columns}. Remove any title above the header, and write numbers with no commas."
        ) from None
    return pa.Table.from_arrays(
        table.columns, schema=pa.schema(_text_field(name, separator) for name in table.column_names)
    )
