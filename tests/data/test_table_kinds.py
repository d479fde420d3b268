"""The tables that statistics has: Excel's, R's, headed text, panels by date, and frames of any library."""

import csv
import datetime
import io
import random

import dask.dataframe as dd
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
from schemas import SKY, TAG, WEATHER, cells, contents, data, refusal, schema, var, write_predictions

import fgc
from fgc.compiler.schema import Field
from fgc.runtime.data import read
from fgc.sklearn import Estimator

pytestmark = pytest.mark.filterwarnings("error::fgc.ModelWarning")

VALUES = {"temp": [[1.5], [-2.25]], "town": [["Åre"], ["New York"]], "sky": [["sun"], [None]]}
SERIES = schema(Field("y", "observed", data("y", "n", "real").axes, "real"))
PANEL = schema(data("x", "n", "int"), var("y", "n", 9), group_by="id")
TEXTS = {
    "tabs.txt": "temp\ttown\tsky\n1.5\tÅre\tsun\n-2.25\tNew York\t\n",
    "commas.dat": "A title\ntemp,town,sky\n1.5,Åre,sun\n-2.25,New York,NA\n",
    "aligned.dat": '  temp  town\t sky \n   1.5  Åre   sun\n -2.25  "New York"  NA \n',
    "numpy.txt": '# temp town sky\n1.5 Åre sun\n-2.25 "New York" ?\n',
    "r.txt": '"temp" "town" "sky"\n"1" 1.5 "Åre" "sun"\n"2" -2.25 "New York" NA\n',
    "r-spaces.csv": '"temp" "town" "sky"\n"1" 1.5 "Åre" "sun"\n"2" -2.25 "New York" NA\n',
    "r-commas.csv": '"temp","town","sky"\n"1",1.5,"Åre","sun"\n"2",-2.25,"New York",NA\n',
    "r-quoted.tsv": '"temp"\t"town"\t"sky"\n"1"\t1.5\t"Åre"\t"sun"\n"2"\t-2.25\t"New York"\tNA\n',
    "r-bare.tsv": "temp\ttown\tsky\nfirst\t1.5\tÅre\tsun\nsecond\t-2.25\tNew York\tNA\n",
}


@pytest.mark.parametrize("name", TEXTS)
def test_headed_text_and_the_tables_of_r(save, name):
    assert contents(WEATHER, read(WEATHER, save(name, TEXTS[name]))) == VALUES
    for output in ["out.csv", *["out.txt"] * name.endswith((".txt", ".dat"))]:
        write_predictions(WEATHER, name, [{"wet": True}, {"wet": False}], ["wet"], output)
        assert contents(WEATHER, read(WEATHER, output)) == VALUES


def test_a_cell_too_many_in_every_row_is_not_taken_for_a_row_name(save):
    message = refusal(read, WEATHER, save("a.csv", "temp,town\n1,5,a\n2,5,b\n"))
    assert message.startswith("a.csv, row 2: has 3 cells, but the header has 2") and "row.names" in message


@pytest.mark.parametrize("seed", range(40))
def test_rows_and_their_lines_are_those_of_the_csv_module(save, seed):
    rng, stream, lines = random.Random(seed), io.StringIO(), []
    delimiter, quoting = rng.choice(",;|"), rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(stream, delimiter=delimiter, quoting=quoting, lineterminator="\n")
    rows = [
        [str(k), *("".join(rng.choices('ab,;|"\n ', k=4)).strip() for _ in "vw")] for k in range(rng.choice([3, 70]))
    ]
    writer.writerow("uvw")
    for row in rows:
        stream.write(rng.choice(["", "", "", "\n", " \n"]))
        lines.append(stream.getvalue().count("\n") + 1)
        writer.writerow(row + [""] * rng.choice([0, 0, 0, 2]))
    model = schema(*(data(name, [], "text") for name in "uvw"))
    batch = read(model, save("a.csv", stream.getvalue()))
    assert contents(model, batch) == {name: [[row[k]] for row in rows] for k, name in enumerate("uvw")}
    assert list(map(batch.place, range(batch.count))) == [f"a.csv, row {line}" for line in lines]


def workbook(name, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(name)
    return name


def test_excel(save):
    rows = [["Weather"], [], ["Temp", "town", "sky", "a\nnote"], [1.5, "Åre", "sun"], [-2.25, "New York"], [None]]
    assert contents(WEATHER, read(WEATHER, workbook("a.xlsx", Notes=[["by Kim"]], May=rows))) == VALUES
    workbook("b.xlsx", April=[*rows[:4], [3, "Oslo", "snow"]], May=rows)
    assert "several sheets that may hold the table: `April`, `May`" in refusal(read, WEATHER, "b.xlsx")
    for sheet in ("May", 2):
        assert contents(WEATHER, read(WEATHER, "b.xlsx", sheet=sheet)) == VALUES
    assert refusal(read, WEATHER, "b.xlsx", sheet="April").startswith("b.xlsx, row 5, column sky: `snow` is not")
    assert "did you mean `May`" in refusal(read, WEATHER, "b.xlsx", sheet="Mai")
    assert refusal(read, WEATHER, workbook("c.xlsx", Empty=[])) == "c.xlsx: is empty"
    assert "is not a readable Excel workbook" in refusal(read, WEATHER, save("d.xlsx", "temp\n1\n"))
    text = write_predictions(WEATHER, "a.xlsx", [{"sky": "fog"}] * 2, ["sky"])
    assert text == "Temp,town,sky,a note,sky_predicted\n1.5,Åre,sun,,fog\n-2.25,New York,,,fog\n"


@pytest.mark.parametrize(
    ("name", "call"), [("a.dta", "pandas.read_stata('a.dta')"), ("a.SAV", "read_spss"), ("a.RData", "pyreadr.read_r")]
)
def test_another_program_s_file_names_the_call_that_reads_it(save, name, call):
    assert call in refusal(read, WEATHER, save(name, "x"))


def test_a_last_missing_value_as_pandas_writes_it(save):
    pd.DataFrame({"y": [1, None, 2, None]}).to_csv(save("a.csv", ""), index=False)
    assert np.array_equal(read(SERIES, "a.csv").columns["y"].values, [1, np.nan, 2, np.nan], equal_nan=True)


@pytest.mark.parametrize("mark", [".", "#N/A", "#DIV/0!", "n/a"])
def test_a_mark_for_a_missing_number(save, mark):
    assert "the option `missing`" in refusal(read, SERIES, save("a.csv", f"id,y\n1,1.5\n2,{mark}\n"))
    assert np.array_equal(read(SERIES, "a.csv", missing=mark).columns["y"].values, [1.5, np.nan], equal_nan=True)


def test_a_value_of_an_example_is_compared_in_one_form(save):
    model = schema(data("site", [], TAG), data("k", [], "real"), var("y", "n", 9), group_by="id")
    batch = read(model, save("a.csv", "id,site,k,y\n1,\u00e9,1,0\n1,e\u0301,1.0,0\n"), grow=True)
    assert cells(model, batch, "site") == [["\u00e9"]]


@pytest.mark.parametrize("kind", ["bins", "dates", "times", "zones", "periods"])
def test_bins_and_dates_are_the_labels_of_their_csv_file(save, kind):
    days = pd.to_datetime(["2020-01-02", None, "2020-03-01", "2020-01-02"])
    column = {
        "bins": pd.cut([10, np.nan, 70, 25], [0, 40, 80, 120]),
        "dates": days,
        "times": days + pd.Timedelta(hours=6),
        "zones": days.tz_localize("UTC"),
        "periods": days.to_period("M"),
    }[kind]
    model, frame = schema(var("y", [], TAG)), pd.DataFrame({"id": range(4), "y": column})
    frame.to_csv(save("a.csv", ""), index=False)
    expected = cells(model, read(model, "a.csv", grow=True), "y")
    others = [
        pl.DataFrame({"y": [datetime.date(2020, 1, 2), None, datetime.date(2020, 3, 1), datetime.date(2020, 1, 2)]})
    ]
    for source in [frame, {"y": frame["y"]}, *others * (kind == "dates")]:
        assert cells(model, read(model, source, grow=True), "y") == expected


FRAMES = {
    "index": lambda frame: frame.set_index("id"),
    "levels": lambda frame: frame.set_index(["id", "x"]),
    "polars": lambda frame: pl.from_pandas(frame),
    "lazy": lambda frame: pl.from_pandas(frame).lazy(),
    "Dask": lambda frame: dd.from_pandas(frame, 2),
    "table": pa.table,
    "batch": pa.RecordBatch.from_pandas,
    "reader": lambda frame: pa.table(frame).to_reader(1),
    "dataset": lambda frame: pyarrow.dataset.dataset(pa.table(frame)),
}


@pytest.mark.parametrize("form", FRAMES)
def test_any_frame(form):
    frame = pd.DataFrame({"id": ["b", "b", "a", "a"], "x": [1, 2, 3, 4], "y": [0, 1, 0, 1]})
    assert cells(PANEL, read(PANEL, FRAMES[form](frame)), "x") == [[1, 2], [3, 4]]
    model = "data x: real\nvar y: 2\nweight a, b\nfactor: y * (a + b * x)"
    expected = Estimator(model).fit(frame).predict_proba(frame)
    assert np.array_equal(Estimator(model).fit(FRAMES[form](frame)).predict_proba(FRAMES[form](frame)), expected)


def test_cells_that_arrow_has_no_type_for():
    model, values = schema(var("sky", [], SKY)), [{"sun", "fog"}, "rain", None]
    for frame in (pd.DataFrame({"sky": values}), pl.DataFrame({"sky": pl.Series(values, dtype=pl.Object)})):
        assert cells(model, read(model, frame), "sky") == [[value] for value in values]


def test_a_panel_by_date_is_regrouped_and_written_as_it_was(save):
    rows = [f"{id},{10 * day + k}" for day in range(3) for k, id in enumerate("cab") if (day, id) != (0, "a")]
    save("a.csv", "\n".join(["id,x", *rows, ""]))
    assert "`regroup`" in refusal(read, PANEL, "a.csv")
    expected = [[0, 10, 20], [2, 12, 22], [11, 21]]
    for source in ("a.csv", pd.read_csv("a.csv")):
        assert cells(PANEL, read(PANEL, source, regroup=True), "x") == expected
    single = schema(data("x", [], "int"), group_by="id")  # each row is an example, and stays where it is
    assert cells(single, read(single, "a.csv", regroup=True), "x") == [[int(row[2:])] for row in rows]
    found = [{"y": np.array(x)} for x in expected]
    text = write_predictions(PANEL, "a.csv", found, ["y"], regroup=True)
    assert text.split()[1:] == [f"{row},{row[2:]}" for row in rows]
    assert "row 3, column id: the cell to group by" in refusal(
        read, PANEL, save("a.csv", "id,x\na,1\n,2\n"), regroup=True
    )


def test_a_series_of_example_weights_goes_by_its_index():
    model = fgc.compile("var y: bool\nweight w\nfactor: w * y").with_weights(w=1.0)
    frame = pd.DataFrame({"y": [True, False, False], "w": [5.0, 1, 2]}, index=list("abc"))
    expected = np.log1p(np.e) - 5 / 8
    for examples in (frame, {"y": frame["y"]}):
        assert model.nll(examples, example_weights=frame["w"].sort_values()) == pytest.approx(expected)
    fitted = model.fit(frame, example_weights=frame["w"].sort_values())
    assert fitted.weights["w"] == pytest.approx(np.log(5 / 3), abs=1e-4)
    assert "is not that of the examples" in refusal(model.nll, frame, example_weights=frame["w"].set_axis(list("xyz")))
    plain = frame.reset_index(drop=True)
    assert "different orders" in refusal(model.nll, plain, example_weights=plain["w"].sort_values())
    model = fgc.compile('size n\nvar y[n]: bool\ngroup by "id"\nweight w\nfactor for i: w * y[i]').with_weights(w=1.0)
    panel = pd.DataFrame({"id": [9, 9, 2], "y": [True, True, False], "w": [3, 3, 1]})
    by_id = panel.groupby("id")["w"].first()
    assert model.nll(panel, example_weights=by_id) == model.nll(panel, example_weights=[3, 1])
    assert "lacks the id `9`" in refusal(model.nll, panel, example_weights=by_id[:1])
