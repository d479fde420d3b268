"""Large arrays, and data that is given once for many examples, read as their lists do."""

import pickle

import numpy as np
import pytest
from schemas import SKY, TAG, contents, data, schema, var

from fgc.base.errors import DataError
from fgc.runtime.data import read
from fgc.runtime.data.interning import interned

WIRED = schema(
    data("up", "n", "n"), data("w", "n", "real"), data("name", "n", "text"), data("t", [], TAG), var("y", "n", SKY)
)
ONCE = {"up": [2, 0, 0], "w": np.array([0.5, 1.0, 0.5]), "name": ["a", "b", "a"], "t": "k"}


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", ["U1", "U7", ">U3", "bool", "int8", "uint16", "int64", "float32", "float64"])
@pytest.mark.parametrize("kinds", [1, 100, 50_000])
def test_interning_numbers_each_item_once(dtype, kinds):
    items = np.random.default_rng(kinds).integers(kinds, size=40_000).astype(dtype)
    values, codes = interned(items)
    assert values.tolist() == list(dict.fromkeys(items.tolist()))
    assert np.array_equal(values[codes], items)


@pytest.mark.parametrize("labels", [["a", "é", ""], ["sun", "fog", ""], [3.0, 4.0, np.nan]])
def test_a_large_array_is_read_as_its_list(labels):
    model = schema(var("y", "n", TAG))
    array = np.array(labels)[np.random.default_rng(0).integers(3, size=(300, 250))].T
    found, listed = (read(model, {"y": y}, grow=True) for y in (array, array.tolist()))
    assert found.domains == listed.domains
    assert np.array_equal(found.columns["y"].values, listed.columns["y"].values)


@pytest.mark.parametrize("kind", ["object", "string", "category", "polars", "polars categories", "pyarrow"])
def test_a_large_frame_is_read_as_its_list(kind):
    model, library = schema(var("y", [], TAG)), pytest.importorskip(kind.split()[0] if kind[0] == "p" else "pandas")
    labels = np.array(["a", "é", "1", None])[np.random.default_rng(0).integers(4, size=70_000)].tolist()
    if kind == "pyarrow":
        frame = library.table({"y": labels})
    else:
        frame = library.DataFrame({"y": labels}, **({} if kind[0] == "p" else {"dtype": kind}))
    frame = frame.cast(library.Categorical) if " " in kind else frame
    found, listed = (read(model, source, grow=True) for source in (frame, {"y": labels}))
    assert found.domains == listed.domains
    assert np.array_equal(found.columns["y"].values, listed.columns["y"].values)


def test_repeated_cells_are_read_as_they_are_alone():
    model, kinds = (
        schema(var("y", "n", SKY), var("z", "n", 3)),
        {"y": ["fog", None, {"sun", "rain"}, {"fog": 0.3}], "z": [2, None, {0, 1}, 0]},
    )
    many, alone = read(model, {name: [cells] * 100 for name, cells in kinds.items()}), read(model, kinds)
    assert contents(model, many) == {name: rows * 100 for name, rows in contents(model, alone).items()}
    assert many.columns["y"].amounts.tolist() == alone.columns["y"].amounts.tolist() * 100


def test_a_wrong_label_in_a_large_array_is_placed():
    array = np.full((300, 250), "sun")
    array[123, 45] = "snw"
    with pytest.raises(DataError, match=r"example 124: `snw`.*index \[45\]"):
        read(schema(var("y", "n", SKY)), {"y": array})


def test_data_given_once_is_read_as_its_copies():
    y = [["sun", "fog", None]] * 4
    found = read(WIRED, ONCE | {"y": y}, grow=True)
    copies = read(WIRED, [ONCE | {"y": each} for each in y], grow=True)
    for change in (
        lambda b: b.take(np.array([3, 0])),
        lambda b: pickle.loads(pickle.dumps(b)),
        lambda b: read(WIRED, [b, b]),
    ):
        assert contents(WIRED, change(found)) == contents(WIRED, change(copies))
    with pytest.raises(DataError, match="`3` is outside"):
        read(WIRED, ONCE | {"up": [3, 0, 0], "y": y}, grow=True)
