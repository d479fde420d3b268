"""The one example of a query, and the entries that queries ask about."""

import tracemalloc

import numpy as np
import pytest
from schemas import CORA, MONTH, SKY, TAG, cells, contents, data, refusal, schema, var

from fgc.base.errors import LimitError
from fgc.compiler.schema import Axis
from fgc.runtime.data import entry, example

ODD = Axis("Odd", labels=("B-NP", "a, b", "]"))
MODEL = schema(data("x", "n", "real"), var("y", ["n", Axis("1..2", low=1, count=2)], SKY), var("z", [ODD], MONTH))


def test_later_parts_replace_earlier_ones(save):
    save("a.json", '{"x": [1, 2], "z": [1, 2, 3], "y[0, 1]": "rain", "note": 0}')
    parts = [
        {"x": [0], "z[B-NP]": 5},
        "a.json",
        {"x[1]": 7, "y[1]": ["sun", {"sun", "fog"}]},
        {'z["a, b"]': None, "z[']']": "12"},
    ]
    assert contents(MODEL, example(MODEL, parts)) == {
        "x": [[1, 7]],
        "y": [["rain", None, "sun", {"sun", "fog"}]],
        "z": [[1, None, 12]],
    }
    assert cells(MODEL, example(MODEL, [*parts, {"y[1, 2]": "fog", "y[0]": None}]), "y") == [[None, None, "sun", "fog"]]
    assert cells(MODEL, example(MODEL, [*parts, {"y": None}]), "y") == [[None] * 4]


def test_values_from_files_and_sizes_by_hand(save):
    np.save("x.npy", np.array([1.0, 2.0]))
    assert cells(MODEL, example(MODEL, [{"x": "x.npy", "x[0]": 3}]), "x") == [[3, 2]]
    assert cells(MODEL, example(MODEL, [save("x.csv", "x\n4\n5\n")]), "x") == [[4, 5]]
    assert cells(MODEL, example(MODEL, [{"n": 2, "x[0]": 1, "x[1]": 2}]), "x") == [[1, 2]]
    np.save("x.npy", np.zeros((3, 2)))
    assert refusal(example, MODEL, [{"x": "x.npy"}]).startswith("x.npy: holds 3 examples, but a query runs on one")
    assert example(schema(var("y", "n", 2)), [], sizes={"n": 0}).sizes_of(0) == {"n": 0}
    refusal(example, schema(var("y", "nn", 2)), [{"n": 2**40, "y[0, 0]": 1}], kind=LimitError)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"yy": 1}, "the model has no data, variable or size named `yy`\n   = did you mean `y`?"),
        ({"zz[0]": 1}, "the model has no data or variable named `zz`\n   = did you mean `z`?"),
        ({"y[0, 0]": "sun"}, "`0` is outside `1..2`, as given for `y[0, 0]`"),
        ({"y[-1, 1]": "sun"}, "`-1` is outside `n`"),
        ({"z[0]": 1}, "`0` is not a label of `Odd`"),
        ({"y[0, 1]": 1}, "`1` is not a label of `Sky`"),
        ({"x[0, 0]": 1}, "`x[0, 0]` has too many subscripts"),
        ({"y[0]": ["sun"]}, "`y[0]` is given the shape [1], where [2] is expected"),
        ({"y[0]": "sun"}, "`y[0]` has too few axes"),
        ({"y[0": "sun"}, "`y[0` is neither a name nor an entry"),
        ({"y[]": "sun"}, "the subscripts of `y[]` are not labels"),
        ({"x[0]": None}, "the data `x` is missing, at index [0]"),
        ({"x[0]": float("nan")}, "the data `x` is NaN"),
        ({"x": np.zeros((1, 1))}, "`x` is given an array of shape (1, 1)"),
    ],
)
def test_faults(part, message):
    assert refusal(example, MODEL, [{"x": np.zeros(1)}, part]).startswith(message)


def test_an_unseen_label_is_an_error():
    model = schema(var("y", [], TAG))
    assert "did you mean `NOUN`?" in refusal(example, model, [{"y": "noun"}], domains={"Tag": ("NOUN", "VERB")})
    assert "fit the model first" in refusal(example, model, [{"y": "noun"}])


def test_named_positions_are_subscripts():
    graph = {"node": ["b", "a"], "words": ["x", "y"], "u": ["a"], "v": ["b"]}
    batch = example(CORA, [graph, {"label[a]": 3}])
    assert (cells(CORA, batch, "label"), cells(CORA, batch, "u")) == ([[None, 3]], [[1]])
    assert entry(CORA, "label[a]", {"n": 2, "m": 1}, {}, {"n": ["b", "a"]})[1].tolist() == [1]
    assert "no position of `n` has that name" in refusal(example, CORA, [graph, {"label[0]": 3}])


@pytest.mark.parametrize(
    ("text", "numbers", "shape"), [("y", range(6), (3, 2)), ("y[1]", [2, 3], (2,)), (" y [ 2 , 1 ] ", [4], ())]
)
def test_entries(text, numbers, shape):
    name, found, found_shape = entry(MODEL, text, {"n": 3}, {})
    assert (name, found.tolist(), found_shape) == ("y", list(numbers), shape)


@pytest.mark.parametrize("order", "CF")
def test_a_large_array_is_copied_once(order):
    model, scores = schema(data("U", "hw", "real")), np.ones((500, 500), order=order)
    tracemalloc.start()
    batch = example(model, [{"U": scores}])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    scores[:] = np.nan
    assert peak < 1.05 * scores.nbytes and batch.columns["U"].values.sum() == scores.size
