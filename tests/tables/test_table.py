"""The reader of tables: files as they really come, and columns whose rows do not depend on each other."""

import datetime
import decimal
import gzip

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tensorflow as tf

import tfrl
from tfrl import DataError
from tfrl.tables.column import Column
from tfrl.tables.features import Cells, infer_columns
from tfrl.tables.table import Table
from tfrl.tables.times import read_times

CLEAN = "code,city,kg,new\n007,Köln,1.5,true\n012,NA,-2,false\n007,,NA,true\n"
EXPECTED = {"code": ["007", "012", "007"], "city": ["Köln", "NA", None], "kg": [1.5, -2, None], "new": [1, 0, 1]}


def content(source, only=None):
    table = Table(source, "The log", only)
    found = {name: table[name].typed().categories() for name in table.names}
    return {name: [values[place] for place in places] for name, (places, values) in found.items()}


def written(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(text.encode() if isinstance(text, str) else text)
    return file


VARIANTS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "a line that names the separator": "sep=;\n" + CLEAN.replace(",", ";"),
    "a byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "Windows' line ends": CLEAN.replace("\n", "\r\n"),
    "empty rows": "\n,,,\n" + CLEAN.replace("\n0", "\n\n,,,\n  \n0") + ",,\n\n",
    "spaces": CLEAN.replace(",", " , "),
    "a last separator": CLEAN.replace("\n", ",\n"),
    "quotes": "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in CLEAN.splitlines()),
    "other words": CLEAN.replace("true", "TRUE").replace("-", "\N{MINUS SIGN}").replace(",,NA", ",,#N/A"),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_file_reads_as_the_clean_one(name, tmp_path):
    assert content(written(tmp_path / "log [1].csv", VARIANTS[name])) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Orders\n" + CLEAN, "header, Orders, has 1 fields.*title"),
        ("Orders,,,\n" + CLEAN, "only \\['Orders'\\].*title"),
        (CLEAN.replace(",", ";").replace(".", ","), "'kg' has '1,5' in row 0.*decimal point"),
        (CLEAN.replace(".", ","), "has 5.*no commas"),
        (CLEAN.replace("kg", "KG"), "no column 'kg'. Did you mean 'KG'"),
        (CLEAN.encode("latin-1"), "not in UTF-8"),
        (CLEAN.replace("new", "kg"), "2 columns named 'kg'"),
        (CLEAN.splitlines()[0] + "\n", "no rows"),
        ("", "empty"),
        (b"PAR1" + bytes(20), "log.csv cannot be read"),
    ],
)
def test_a_file_that_cannot_be_read_right_is_named(text, message, tmp_path):
    with pytest.raises(DataError, match=message):
        Table(written(tmp_path / "log.csv", text), "The log")["kg"].numbers()


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_several_files_and_remote_ones(suffix, tmp_path):
    frame, remote = pd.DataFrame({"n": [1, 2, 3], "day": ["mon", "mon", "tue"]}), f"ram://{tmp_path.name}"
    names = [f"day=mon/a.{suffix}", f"day=mon/b.{suffix}", f"day=tue/a.{suffix}"]
    for row, name in enumerate(names):
        getattr(frame[["n"]][row : row + 1], f"to_{suffix}")(written(tmp_path / name, ""), index=False)
        with tf.io.gfile.GFile(f"{remote}/{name}", "wb") as file:
            file.write((tmp_path / name).read_bytes())
    written(tmp_path / "_SUCCESS", "")
    assert content(tmp_path) == content(tmp_path, ["n", "day"]) == frame.to_dict("list")
    for folder in (tmp_path, remote):
        assert content([f"{folder}/{name}" for name in names]) == {"n": [1, 2, 3]}
        assert content(f"{folder}/day=mon/*.{suffix}") == {"n": [1, 2]}
    with pytest.raises(DataError, match="only one has the column 'm'"):
        content([tmp_path / names[0], written(tmp_path / "other.csv", "n,m\n1,2\n")])


def test_a_request_with_only_its_saved_index_is_no_empty_row(tmp_path):
    pd.DataFrame({"kg": [1, np.nan, 3]}).to_csv(tmp_path / "requests.csv")
    assert content(tmp_path / "requests.csv") == {"kg": [1, None, 3]}


@pytest.mark.parametrize("url", ["s3://bucket/log.parquet", "hdfs://127.0.0.1/log.parquet"])
def test_arrows_own_file_systems_are_never_used(url, monkeypatch):
    monkeypatch.setattr(tf.io.gfile, "get_registered_schemes", lambda: ["ram"])
    with pytest.raises(ValueError, match="TensorFlow has no file system"):
        Table(url, "The log")


def test_every_kind_of_table_gives_the_same():
    frame = pd.DataFrame(EXPECTED, index=[5, 3, 4])
    forms = [frame, frame.to_dict(), frame.to_dict("list"), frame.to_dict("records"), frame.to_records(index=False)]
    forms += [pa.table(EXPECTED), pa.table(EXPECTED).to_reader(), pl.DataFrame(EXPECTED), frame.convert_dtypes()]
    forms += [frame.astype("category"), pl.DataFrame(EXPECTED).cast({"city": pl.Categorical}), frame.astype(object)]
    assert [content(each) for each in forms] == [EXPECTED] * len(forms)
    assert Table(frame.set_index("code"), "")["code"].values.to_pylist() == EXPECTED["code"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([2**60 + 1, None], [2**60 + 1, None]),
        ([decimal.Decimal("9.99"), 2.5, True], [9.99, 2.5, 1]),
        ([decimal.Decimal(2**60 + 1)], [2**60 + 1]),
        (np.float32([9.99, 7]), [9.99, 7]),
        ([7, "a", 7.0], ["7", "a", "7"]),
        ([b"a", b"\xff"], ["a", "\\xff"]),
        (tf.constant(["a"]), ["a"]),
        ([None, None], [None, None]),
    ],
)
def test_values_stay_exact(values, expected):
    assert content({"x": values}) == {"x": expected}


@pytest.mark.parametrize("form", [pd.Series, list, lambda bands: pd.Series(bands).astype(object)])
def test_a_rows_cells_are_the_same_in_any_batch(form):
    def table(ages):
        return Table({"band": form(pd.cut(ages, [0, 30, 60])), "age": ages}, "The log")

    for first in ([20, 50], [20, 50, np.nan]):
        columns = infer_columns(table(first), ["band", "age"], 512)
        short, long = (Cells(columns, table(ages))[:] for ages in ([20, 50], [20, 50, np.nan]))
        assert short.tolist() == long[:2].tolist() == [[len(first) - 2, 20], [len(first) - 1, 50]]


@pytest.mark.parametrize(
    ("first", "later", "is_refused"),
    [
        (["de", "fr"], [0, 1], True),
        (["de", "fr"], "0\n1", True),
        (["007", "012"], [7], True),
        (pd.Categorical([5, 6]), ["five"], True),
        (["007", "012"], "123\n007", False),
        (pd.Categorical([5, 6]), "5.0\n9", False),
        (["1", "2"], [2, 3], False),
        (["38", "40"], ["XL"], False),
        (["de", "fr"], [np.nan], False),
    ],
)
def test_a_changed_type_is_refused(first, later, is_refused, tmp_path):
    columns = infer_columns(Table({"x": first}, ""), ["x"], 512)
    table = Table(written(tmp_path / "log.csv", f"x\n{later}") if isinstance(later, str) else {"x": later}, "")
    if is_refused:
        with pytest.raises(DataError, match="in row 0: its type has changed"):
            Cells(columns, table)
    else:
        assert 2 in Cells(columns, table)[:]


@pytest.mark.parametrize("cells", ["1,5 2,5 3", "1 2 3 ?", "$1 $2 $3", "1,000 2,000 3,000"])
def test_numbers_never_become_categories_in_silence(cells, tmp_path):
    file = written(tmp_path / "log.csv", "x;y\n" + "".join(f"{cell};0\n" for cell in cells.split()))
    with pytest.raises(DataError, match="looks like numbers"):
        infer_columns(Table(file, ""), ["x"], 512)


@pytest.mark.parametrize(
    "form", ["{}kg", "{}.5kWh", "EUR {}.50", "usd{}", "{}.2 mg/L", "{}m³/h", "0.{} €/kWh", "{}:25"]
)
def test_many_numbers_with_a_unit_are_refused_and_a_few_are_sizes(form):
    with pytest.raises(DataError, match="looks like numbers"):
        infer_columns(Table({"x": [form.format(n) for n in range(1, 61)] * 2}, ""), ["x"], 512)
    for names in ([form.format(n) for n in range(1, 6)], [f"SKU{n}" for n in range(60)]):
        assert infer_columns(Table({"x": names * 2}, ""), ["x"], 512)[0].vocabulary == sorted(names)


@pytest.mark.parametrize(("stray", "form"), [("00", "1.{}"), ("085", "{}")])
def test_one_leading_zero_makes_no_codes_of_numbers(stray, form, tmp_path):
    file = written(tmp_path / "log.csv", "\n".join(["x", *map(form.format, range(1, 200)), stray]))
    with pytest.raises(DataError, match=f"'{stray}' in row 199: it looks like numbers"):
        infer_columns(Table(file, ""), ["x"], 512)
    postcodes = ["01067", *map(str, range(10115, 10315))]
    assert infer_columns(Table({"x": postcodes * 2}, ""), ["x"], 512)[0].vocabulary == postcodes


@pytest.mark.parametrize(
    "names",
    [
        *(["01067", *map(str, range(10115, 10215)), odd] for odd in ("unknown", "10115-1234", "1010")),
        [f"{hour:02}:{minute:02}" for hour in range(24) for minute in (0, 15, 30, 45)],
        [f"{waist}{length}" for waist in range(28, 56) for length in "SML"],
        [f"{line}{branch}" for line in range(1, 40) for branch in "GH"],
    ],
    ids=lambda names: names[-1],
)
def test_postcodes_slots_and_sizes_are_categories(names):
    assert infer_columns(Table({"x": names * 2}, ""), ["x"], 512)[0].vocabulary == sorted(names)


def test_a_workbook_is_named_as_one(tmp_path):
    (tmp_path / "log.xlsx").write_bytes(b"PK\x03\x04\x14\x00\xff\xfe")
    with pytest.raises(DataError, match="workbook"):
        Table(tmp_path / "log.xlsx", "")


def test_spellings_of_a_category_are_one_unless_its_type_has_them_all():
    spellings = ["de", "DE ", "fr", "de"]
    for values, expected in ((spellings, [0, 0, 1, 0]), (pd.Categorical(spellings), [1, 0, 2, 1])):
        table = Table({"x": values}, "")
        assert Cells(infer_columns(table, ["x"], 512), table)[:].ravel().tolist() == expected


def test_ids_that_seem_to_be_one_are_named():
    with pytest.raises(DataError, match="ids 'Hat', 'hat', 'hat ', which seem to be one"):
        Column("item", ["hat", "bag", "Hat", "hat "]).sorted_ids()


def test_times_are_no_feature_in_a_file_either(tmp_path):
    for source in ({"x": [datetime.date(2026, 1, 5)]}, written(tmp_path / "log.csv", "x\n2026-01-05\n")):
        with pytest.raises(DataError, match="'x' holds times"):
            infer_columns(Table(source, ""), ["x"], 512)


@pytest.mark.parametrize(
    ("separator", "fields", "is_refused"),
    [
        (";", "950 1.200 -12.050 NA", True),
        (";", "1.234 12.051", True),
        ("\t", "950 1.200", True),
        (";", "1.200 0.950", False),
        (";", "1.234 950 1.25", False),
        (";", "1.234 9500", True),
        (",", "1.200 950.000", False),
        (",", "1.234 950", False),
        (",", "1.200 0", False),
        (";", "12 950", False),
    ],
)
def test_dots_between_thousands_are_not_taken_for_decimal_points(separator, fields, is_refused, tmp_path):
    text = "".join(
        f"{each}{separator}1.200\n" for each in ["7"] * 150 * is_refused * (separator != ";") + fields.split()
    )
    table = Table(written(tmp_path / "log.csv", f"kg{separator}spare\n{text}"), "The log")
    if is_refused:
        with pytest.raises(DataError, match=r"'kg' has '1\.2\d\d' in row \d+: its dots seem to separate thousands"):
            table["kg"].numbers()
    else:
        assert table["kg"].numbers().tolist() == [float(each) for each in fields.split()]


def test_dots_between_thousands_are_refused_in_a_column_of_text_too():
    with pytest.raises(DataError, match="its dots seem to separate thousands"):
        Table({"kg": ["950", "1.200"]}, "The log")["kg"].numbers()
    assert Table({"kg": ["950", "1.25"]}, "The log")["kg"].numbers().tolist() == [950, 1.25]


def column_in_a_file(fields, folder):
    return Table(written(folder / "log.csv", "".join(f"{each};1\n" for each in ["x", *fields.split()])), "The log")["x"]


@pytest.mark.parametrize(
    ("fields", "time_format"),
    [
        ("11.2025 12.2025 01.2026", "%m.%Y"),
        ("12.2025 1.2026", "%m.%Y"),
        ("30.11 01.12", "%d.%m"),
        ("2026.9 2026.10", "%Y.%m"),
        ("31122025 10012026", "%d%m%Y"),
    ],
)
def test_dates_that_read_as_numbers_are_not_sorted_as_numbers(fields, time_format, tmp_path):
    column = column_in_a_file(fields, tmp_path)
    with pytest.raises(DataError, match="seems to be a date.*time_format"):
        read_times(column)
    assert (np.diff(read_times(column, time_format)) > 0).all()


@pytest.mark.parametrize("fields", ["0.25 1.5 11.2025", "2026.25 2026.5", "20251231 20260110", "10.25 11.10", "1 2"])
def test_times_that_are_numbers_stay_numbers(fields, tmp_path):
    assert read_times(column_in_a_file(fields, tmp_path)).tolist() == list(map(float, fields.split()))


@pytest.mark.parametrize(
    ("fields", "ids"),
    [
        ("12E4 1E5 7", ["12E4", "1E5", "7"]),
        ("+49301 +49302", ["+49301", "+49302"]),
        ("7 7.0 9.90", [7, 9.9]),
        ("192.168.100.101 192.168.100.102", ["192.168.100.101", "192.168.100.102"]),
    ],
)
def test_ids_in_a_file_are_not_rewritten(fields, ids, tmp_path):
    assert column_in_a_file(fields, tmp_path).typed_as_ids().sorted_ids()[1] == ids


def test_items_or_episodes_that_are_the_same_number_are_not_merged(tmp_path):
    path = written(tmp_path / "log.csv", "x,id,a,r\n0,1.1,0,0\n1,1.10,1,1\n2,1.2,0,0\n")
    with pytest.raises(DataError, match=r"'1\.1' and '1\.10', which are the same number"):
        tfrl.BanditTFPolicy.from_logs(path, ["x"], "id", "r")
    with pytest.raises(DataError, match="the same number"):
        tfrl.Dataset.from_table(path, ["x"], "a", "r", episode="id")


@pytest.mark.parametrize("lost", [1067, "1067", 1067.0])
def test_a_known_code_without_its_zeros_is_no_new_category(lost):
    columns = infer_columns(Table({"zip": ["01067", "10115"]}, "The log"), ["zip"], 512)
    assert Cells(columns, Table({"zip": [10115, 80331]}, "The log"))[:].tolist() == [[1], [2]]
    with pytest.raises(DataError, match="seems to be '01067' without its zeros"):
        Cells(columns, Table({"zip": [lost]}, "The log"))
