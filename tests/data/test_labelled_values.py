"""Series and frames are read by label, times are no numbers, and a code for missing values survives rounding."""

import datetime
import itertools

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import fgc
from fgc.runtime.data import example, read
from fgc.sklearn import Estimator

SKY = ["sun", "fog", "rain"]
DOMAINS = "domain Sky = {sun, fog, rain}\ndomain Spin = {1, -1}\nvar state: 3\n"
AXES = {"Sky": SKY, "bool": [False, True], "Spin": [1, -1], "3": [0, 1, 2]}


def schema(text):
    return fgc.compile(DOMAINS + text)._program.schema


def values(text, name="U", **given):
    return example(schema(text), [given]).columns[name].values.tolist()


def each_way(axes, value):
    """The numbers that a value gives as data, as a constant and as a weight."""
    yield values(f"data U[{axes}]: real", U=value)
    yield np.ravel(fgc.compile(DOMAINS + f"const U[{axes}] = 0.5", {"U": value})._program.constants["U"]).tolist()
    yield (
        fgc.compile(DOMAINS + f"weight U[{axes}]\nfactor: 0 * state")
        .with_weights(U=value)
        .weights["U"]
        .ravel()
        .tolist()
    )


pytestmark = pytest.mark.filterwarnings("ignore:.*(never|not) (used|read):fgc.ModelWarning")


@pytest.mark.parametrize("axes", [*zip(AXES), *itertools.permutations(AXES, 2), ("Sky", "Sky", "bool")])
def test_any_order_of_labels_gives_the_declared_one(axes):
    index = pd.MultiIndex.from_product([AXES[axis] for axis in axes]) if len(axes) > 1 else AXES[axes[0]]
    series = pd.Series(np.arange(len(index), dtype=float), index)
    forms = [series[::-1], series.sample(frac=1, random_state=1), series.to_xarray() if len(axes) == 1 else series]
    if len(axes) > 1:
        forms += [series.unstack().iloc[::-1, ::-1], series.unstack(list(range(1, len(axes))))]
    for form in forms:
        assert list(each_way(", ".join(axes), form)) == [series.tolist()] * 3


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (["sun", "fog", "snow"], "`snow`, which is not a label of `Sky`"),
        (["sun", "fog"], "no value for `rain`"),
        (["sun", "fog", "fog"], "twice for `fog`"),
        ([2, 0, 1], "`2`, which is not a label"),
    ],
)
def test_labels_that_do_not_match_are_named(index, message):
    series = pd.Series(1.0, index)
    for use in (
        lambda: values("data U[Sky]: real", U=series),
        lambda: fgc.compile(DOMAINS + "const U[Sky] = 0", {"U": series}),
        lambda: fgc.compile(DOMAINS + "weight U[Sky]").with_weights(U=series),
    ):
        with pytest.raises(fgc.Error, match=message):
            use()


def test_rows_entries_and_many_examples():
    frame = pd.DataFrame({"rain": [3, 6], "sun": [1, 4], "fog": [2, 5]}, index=[9, 7])
    for value in (frame, [frame.iloc[0], frame.iloc[1]], pl.from_pandas(frame), pa.table(frame.to_dict("list"))):
        assert values("size n\ndata U[n, Sky]: real", U=value) == [1, 2, 3, 4, 5, 6]
        assert read(schema("data U[Sky]: real"), {"U": value}).columns["U"].values.tolist() == [1, 2, 3, 4, 5, 6]
    assert values("data U[2, Sky]: real", U=frame, **{"U[0]": frame.iloc[1]}) == [4, 5, 6, 4, 5, 6]
    assert values("var U[Sky]: bool", U=pd.Series({"rain": True, "fog": None, "sun": False})) == [0, -1, 1]
    assert list(each_way("Sky", pd.Series([3.0, 1, 2]))) == [[3, 1, 2]] * 3


def test_series_along_rows_keep_their_order_and_stay_paired():
    text, x = "size n\ndata x[n], U[n]: real", pd.Series([1.0, 2, 3], [2, 0, 1])
    assert values(text, x=x, U=x) == values(text, x=x, U=x[::-1]) == [1, 2, 3]
    assert read(schema("data x, U: real"), {"x": x, "U": x[::-1]}).columns["U"].values.tolist() == [1, 2, 3]
    with pytest.raises(fgc.DataError, match="same index in different orders"):
        values(text, x=x, U=x.sort_index())
    graph = "size n\ndata U[n]: real\ndata root: n"
    assert values(graph, U=x.rename_axis("node"), root=0) == [2, 3, 1]
    with pytest.raises(fgc.DataError, match="out of order"):
        values(graph, U=x, root=0)


def test_an_index_names_positions():
    text, series = 'size n from "id"\ndata x[n], U[n]: real', pd.Series({"c": 3.0, "a": 1, "b": 2})
    assert values(text, id=["a", "b", "c"], x=[0] * 3, U=series) == [1, 2, 3]
    nodes = pd.DataFrame({"id": ["b", "c", "a"], "x": 0.0}, index=["p", "q", "r"])
    assert example(schema(text), [nodes, {"U": series}]).columns["U"].values.tolist() == [2, 3, 1]
    assert values(text, id=nodes["id"], x=nodes["x"], U=series) == [2, 3, 1]


def test_open_domains_and_text():
    own, series = schema("domain Tag\ndata U[Tag]: real\nvar y: Tag"), pd.Series({"b": 2.0, "a": 1})
    assert read(own, {"U": series, "y": ["b", "a"]}, grow=True).columns["U"].values.tolist() == [1, 2, 1, 2]
    with pytest.raises(fgc.DataError, match="`b`, which is not a label of `Tag`"):
        read(own, {"U": series, "y": ["c", "a"]}, grow=True)
    text = "data f: bag\nweight w[text, Sky]\nvar y: Sky\nfactor: w[f, y]"
    table = pd.DataFrame({"rain": [1.0, 2], "fog": 0.0, "sun": 0.0}, index=["a", "b"])
    model = fgc.compile(DOMAINS + text).with_weights(w=table)
    assert model.given(f=series).score({"y": "rain", "state": 0}) == 5


DAYS = np.array([1, 2], "m8[D]").astype("m8[ns]")
DATES = np.datetime64("2020-01-01", "ns") + DAYS


@pytest.mark.parametrize("times", [DAYS, DATES, DAYS.astype("m8[ms]")], ids=["durations", "dates", "milliseconds"])
@pytest.mark.parametrize(
    "form",
    [np.array, list, np.ma.array, pd.Series, pd.Index, pd.Categorical, pl.Series, pa.array, lambda x: [0.5, x[0]]],
)
def test_a_time_is_no_number(times, form):
    value = form(times)
    uses = [
        lambda: fgc.compile("const U[2] = 0", {"U": value}),
        lambda: fgc.compile("weight U[2]").with_weights(U=value),
        lambda: fgc.compile("var y: bool\nweight w\nfactor: w * y").fit({"y": [0, 1]}, example_weights=value),
        lambda: read(schema("data U: bag"), {"U": {"age": times[0], "v": value}}),
    ]
    for kind in (
        "data U[2]: real",
        "data U: int",
        "var U[2]: real",
        "data U[1, 2]: real",
        *["data U: text"] * (times is not DATES),
    ):
        uses.append(lambda kind=kind: read(schema(kind), {"U": [value] if "1," in kind else value}))
    for use in uses:
        with pytest.raises(fgc.Error):
            use()


@pytest.mark.parametrize("times", [DAYS, DATES, [datetime.timedelta(1)] * 2], ids=["durations", "dates", "Python"])
@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize("beside", [True, False])
def test_nor_is_a_column_of_times(times, frame, beside):
    table = frame({"a": times, "b": [0.5, 1.5] if beside else times})
    for use in (
        lambda: read(schema("data a: real"), table),
        lambda: read(schema('data U[2]: real from "a", "b"'), table),
        lambda: values("data U[2, 2]: real", U=table),
        lambda: Estimator("data x[2]: real\nvar y: bool\nweight w\nfactor: w * x[0] * y").fit(table, [0, 1]),
    ):
        with pytest.raises(fgc.DataError, match="unit"):
            use()


@pytest.mark.parametrize(
    ("code", "kind"), [*itertools.product([-999.9, -9999, 99.99], [np.float16, np.float32]), (1e20, np.float32)]
)
def test_a_missing_code_matches_in_narrow_floats(code, kind):
    y = np.array([2, code, 4], kind)
    sources = [{"y": y}, {"y": list(y)}, pd.DataFrame({"y": y}), pa.table({"y": y})]
    for source in sources + [{"y": y.astype(float)}] * (kind is np.float32):
        assert np.isnan(read(schema("var y: real"), source, missing=code).columns["y"].values).tolist() == [0, 1, 0]
    for gapped in (table := pa.table({"y": pa.array(y, mask=np.array([True, False, False]))}), pl.from_arrow(table)):
        assert np.isnan(read(schema("var y: real"), gapped, missing=code).columns["y"].values).tolist() == [1, 1, 0]
    assert read(schema("var y: real"), {"y": [-1000.0]}, missing=-999.9).columns["y"].values == -1000
