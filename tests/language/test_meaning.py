"""Programs written to probe one rule each: the product against the oracle, and the oracle against a number."""

from math import e, exp, log

import numpy as np
import pytest
from agreement import assert_agrees
from oracle import Oracle

import fgc

pytestmark = pytest.mark.usefixtures("interpreted")

CHAIN = "size n\nvar y[n]: bool\n"

# With every variable true, log Z counts the instances.
INSTANCES = {
    "factor for i: y[i] * y[i+1]": 3,
    "factor for i: y[i-1] * y[i] * y[i+2]": 1,
    "factor for i: y[i] * y[i+9]": 0,
    "factor for i: y[i] * y[2*i]": 2,
    "factor for i: y[i] * y[(i+1) % n]": 4,
    "factor for i, j: y[i] * y[j]": 16,
    "factor for i, j: y[i] * y[j] * y[i+j]": 10,
    "factor for i, j if i < j: y[i] * y[j]": 6,
    "factor for i for j in 0..i-1: y[i] * y[j]": 6,
    "factor for i in 1..2: y[i]": 2,
    "factor for i in 3..2: y[i]": 0,
    "factor for i in 0..9 if i < n: y[i]": 4,
    "factor for i in {3, 1}: y[i]": 2,
    "factor for i in n, k in 1..3: y[i]": 12,
    "factor for i: y[i] * (y[i+1] if i < n - 1 else 1)": 4,
    "factor for i: y[i] * (y[i-1] if i > 0 else y[i+1])": 4,
    "factor for i: y[i] if y[i+1] else 0": 3,
    "factor for i: y[i] * (y[i-1] if y[i] and i > 0 else 0)": 3,
    "const p[2] = [1, 2]\nfactor for k in 0..2: p[k-1] if all(y[i] for i) and k > 0 else 0": 3,
    "factor: y[0] + (log(0) * (1 + y[1]) if not y[0] else 0)": 1,
    "factor for i: y[i] * y[i+1] + y[i] * y[i+1]": 6,
    "factor for i: y[i] * sum(y[j] * y[i+j] for j)": 10,
    "factor for i: y[i] * sum(y[i+k] for k in 0..1)": 6,
    "factor for i: y[i] * sum(y[i+k] for k in 0..1 if i + k < n)": 7,
    "factor for i: sum(y[i] * y[j] for j)": 16,
    "factor: count(y[i] and y[i+1] for i)": 3,
    "factor: count(y[i] and y[i+1] for i) if n > 1 else 0": 3,
    "const step[2] = [1, 3]\nfactor for i, k: y[i] * y[i + step[k]]": 4,
    "def next(x, i) = x[i+1]\nfactor for j: y[j] * next(y, j)": 3,
    "def at(i) = y[i]\nfactor for j: at(j)": 4,
    "def total(k) = sum(y[i] * k for i)\nfactor for i in 1..2: total(i)": 12,
    "def pairs(x) { factor for i: x[i] * x[i+1] }\ndef twice(x) {\npairs(x)\npairs(x)\n}\ntwice(y)": 6,
}

ARITHMETIC = {
    "-2 ** 2": -4,
    "2 ** 3 ** 2": 512,
    "2 ** -1": 0.5,
    "7 / 2": 3.5,
    "-7 // 2": -4,
    "-7 % 3": 2,
    "7 % -3": -2,
    "7.5 // 2 + 7.5 % 2": 4.5,
    "1 - 2 - 3": -4,
    "true + true": 2,
    "-true": -1,
    "1 < 2 < 2": 0,
    "not 1 == 2": 1,
    "true or false and false": 1,
    "false implies false implies false": 1,
    "true or true implies false": 0,
    "1 if false else 2 if false else 3": 3,
    "min(3, 1, 2) + max(3, 1, 2)": 4,
    "abs(-2) * sqrt(9) + log(exp(2))": 8,
    "3 in 1..3 and 4 not in {1, 2}": 1,
    'prefix("abc", 9) == "abc" and suffix("abc", 0) == "" and drop("abc", 1) == "bc"': 1,
    'shape("McRae--42é") == "XxXx-dx" and lower("ÉA") == "éa"': 1,
    "sum(i for i in 1..0) + count(i > 0 for i in 0)": 0,
    "all(i > 0 for i in 0) and not any(i > 0 for i in 0) and alldiff(i for i in 0)": 1,
    "alldiff(i % 3 for i in 4)": 0,
    "min(i * j for i in 1..2, j in -1..1) + max(i for i in 5 if i % 2 == 1)": 1,
}


@pytest.mark.parametrize(("lines", "count"), INSTANCES.items())
def test_which_instances_a_factor_has(lines, count):
    given = {"data": {"n": 4}, "evidence": {"y": [True] * 4}}
    assert Oracle(CHAIN + lines, **given).log_z() == count
    assert_agrees(CHAIN + lines, **given)
    assert_agrees(CHAIN + lines, data={"n": 4})


@pytest.mark.parametrize(("expression", "value"), ARITHMETIC.items())
def test_operators_and_functions(expression, value):
    text = f"var a: 1\nfactor: {expression}"
    assert Oracle(text).log_z() == pytest.approx(value)
    assert_agrees(text)


@pytest.mark.parametrize("operator", ["+", "-", "*", "/", "//", "%", "**", "<", "<=", "==", "!=", ">=", ">"])
@pytest.mark.parametrize("kind", ["{-3, 2, 1}", "{2, -1}"])
def test_operators_on_variables_and_data(operator, kind):
    text = f"var a, b: {kind}\ndata k: int\nfactor: (a {operator} b) / 9 + (k {operator} b) / 9 + (a {operator} k) / 9"
    assert_agrees(text, data={"k": -2})


# (text, what is given, log Z)
CASES = {
    "no factors": ("var y[3]: 3", {}, 3 * log(3)),
    "no variables": ("factor: 2", {}, 2),
    "nothing at all": ("", {}, 0),
    "only a comment": ("# nothing", {}, 0),
    "a size of 0": (CHAIN + "factor for i: y[i] * y[i+1]\nfactor: 1", {"data": {"n": 0}}, 1),
    "a size of 1": (CHAIN + "factor for i: y[i] * y[i+1]", {"data": {"n": 1}}, log(2)),
    "a global factor over nothing": (CHAIN + "factor: all(y[i] for i) + any(y[i] for i)", {"data": {"n": 0}}, 1),
    "a size from evidence": (CHAIN + "factor for i: y[i]", {"evidence": {"y": [None, True]}}, log(1 + e) + 1),
    "an unused weight": ("var a: bool\nweight w, unused[3]\nfactor: w * a", {"weights": {"w": 1.0}}, log(1 + e)),
    "labels 1, 2": ("var a: {1, 2}\nconst c[{1, 2}] = [5, 7]\nfactor: c[a]", {"evidence": {"a": 1}}, 5),
    "labels 2, 1": ("var a: {2, 1}\nconst c[{2, 1}] = [5, 7]\nfactor: c[a]", {"evidence": {"a": 1}}, 7),
    "labels in two orders": ("var a: {2, 1}\nconst c[1..2] = [5, 7]\nfactor: c[a] + a", {"evidence": {"a": 2}}, 9),
    "words in two orders": ("var a: {p, q}\nvar b: {q, p, r}\nrequire: a == b", {"evidence": {"a": "p"}}, 0),
    "a subset of an axis": ("var a: {r, p}\nconst c[{p, q, r}] = [1, 2, 3]\nfactor: c[a]", {}, log(e + e**3)),
    "labels match by spelling": ('var a: {"1", "2"}\nrequire: a == 2', {"evidence": {"a": "2"}}, 0),
    "words and numbers": ("var a: {1, one}\nfactor: a == 1", {}, log(1 + e)),
    "bool reads 0 and 1": ("var a: bool\nconst c[bool] = [2, 3]\nfactor: c[a] + c[0]", {"evidence": {"a": 1}}, 5),
    "a range as an axis": (
        "var y[-1..1]: bool\nfactor for i: i * y[i]",
        {"evidence": {"y[-1]": 1}},
        log(2 + 2 * e) - 1,
    ),
    "a self-loop": (
        "data u: 2\nvar y[2]: 2\nconst T[2, 2] = [[1, 9], [9, 1]]\nfactor: T[y[0], y[u]]",
        {"data": {"u": 0}},
        1 + log(4),
    ),
    "named positions": (
        'size n from "id"\ndata boss: n\nvar y[n]: bool\nfactor for i: y[i] * (i == boss) * i',
        {"data": {"id": ["ann", "bob"], "boss": "bob"}},
        log(2 + 2 * e),
    ),
    "a constant replaced": ("const k = 2\nconst twice = 2 * k\nvar a: twice", {"consts": {"k": 3}}, log(6)),
    "a factor over 40 variables": (
        f"var a, b: bool\nvar y[38]: 1\nfactor: abs(a + b + {' + '.join(f'y[{i}]' for i in range(38))} - 1)",
        {},
        log(2 + 2 * e),
    ),
    "a state that underflows on the way": (
        "const U[3, 2] = [[0, -900], [0, 0], [-1000, 0]]\nvar y[3]: 2\n"
        "factor for i: U[i, y[i]]\nrequire for i: y[i] == y[i+1]",
        {},
        -900,
    ),
    "a branch that is never taken": (
        "var a: 3\nfactor: log(a - 1) if a > 1 else 1 / (a - 2)",
        {},
        log(1 + e**-0.5 + 1 / e),
    ),
    "a subscript that its branch keeps in range": (
        "var a: 3\nconst c[2] = [1, 2]\nfactor: c[a - 1] if a > 0 else 0",
        {},
        log(1 + e + e**2),
    ),
    "a guard on data": (
        "size n\ndata to[n]: int\nvar y[n]: bool\nfactor for i if to[i] >= 0: y[i] * y[to[i]]",
        {"data": {"to": [-1, 0]}},
        log(3 + e),
    ),
    "statement words as names": (
        "data size: real\nvar map, var: bool\nfactor: size * map * var",
        {"data": {"size": 1}},
        log(3 + e),
    ),
    "built-ins hidden": (
        "const max = 2\nvar count: bool\ndef log(x) = 3 * x\nfactor: log(count) - max",
        {},
        log(1 + e**3) - 2,
    ),
    "a def keeps its meaning": ("def f(x) = abs(x)\ndef abs(x) = 7\nvar a: {-1}\nfactor: f(a) + abs(a)", {}, 8),
    "a parameter hides a name": ("const k = 5\ndef f(k) = k\nvar a: 1\nfactor: f(1) + k", {}, 6),
    "an import hidden": ("import logic\ndef xor(a, b) = 5\nvar a: {true}\nfactor: iff(true, true) + xor(1, 2)", {}, 6),
    "a quoted label": ('const sun = 1\nvar a: {"sun", fog}\nfactor: sun * (a == "sun")', {}, log(1 + e)),
    "a symmetric start": (
        "var a, b: 2\nsymmetric weight T[2, 2] = [[0, 1], [1, 0]]\nfactor: T[a, b]",
        {},
        log(2 + 2 * e),
    ),
    "weights in a branch": (
        "var a: bool\nweight v = 1, w = 2\nfactor: -(v if a else w - 3) / 2",
        {},
        log(exp(-0.5) + exp(0.5)),
    ),
}


@pytest.mark.parametrize(("text", "given", "log_z"), CASES.values(), ids=CASES)
def test_an_edge_of_the_language(text, given, log_z):
    assert Oracle(text, **given).log_z() == pytest.approx(log_z)
    assert_agrees(text, **given)


def test_marginal_map_is_not_map():
    text = "var a, b: 2\nconst t[2, 2] = [[0, 3], [2, 2]]\nfactor: log(t[a, b])"
    posterior, oracle = fgc.compile(text).given(), Oracle(text)
    assert posterior.map()["a"] == oracle.map()[0]["a"] == 0
    assert [posterior.map("a")["a"]] == oracle.marginal_map("a")[0] == [1]


@pytest.mark.parametrize(
    "name",
    ["numpy", "np", "range", "lambda", "self", "theta", "None", "__builtins__", "_", "größe", "变量", "हिन्दी", "ﬁ"],
)
def test_any_name_serves_for_anything(name):
    names = ["D", "n", "c", "x", "y", "w", "f", "p", "g", "i", "lab"]
    text = (
        "domain {D} = {{{lab}, other}}\nsize {n}\nconst {c}[{D}] = [1, 2]\ndata {x}[{n}]: real\nvar {y}[{n}]: {D}\n"
        "weight {w} = 0.5\ndef {f}({p}) = {c}[{p}] + ({p} == {lab})\n"
        "factor {g} for {i}: {w} * {x}[{i}] * {f}({y}[{i}]) * ({y}[{i}] == {y}[{i} + 1])"
    )
    for role in names:
        chosen = {key: name if key == role else key for key in names}
        assert_agrees(text.format(**chosen), data={chosen["x"]: [0.3, -1.0, 2.0]})


def test_names_that_python_would_merge_stay_apart():
    assert_agrees("data ﬁ, fi: real\nvar a: bool\nfactor: (ﬁ - 2 * fi) * a", data={"ﬁ": 1.0, "fi": 3.0})


def test_labels_and_comments_stay_text():
    labels = [
        '"""',
        "'''",
        "\\",
        "a\\nb",
        "{x}",
        "%s",
        '"); raise SystemExit #',
        " ",
        "",
        "\x0c\u2028raise",
        "01",
        "1.0",
    ]
    quoted = ['"' + item.replace("\\", "\\\\").replace('"', '\\"') + '"' for item in labels]
    factors = "".join(f'factor: 0.{k} * (a == {item})  # """ \\\n' for k, item in enumerate(quoted))
    text = f"var a: {{{', '.join(quoted)}}}\n{factors}"
    assert_agrees(text)
    assert list(fgc.compile(text).labels("a")) == labels


CLEAN = "domain D = {a,\n b}  # two\nvar y[2]: D\ndef f(y) {\n factor for i: y[i] == y[i+1]\n}\nf(y)\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" ", "\t"),
        CLEAN.replace(" ", "\xa0"),
        CLEAN.rstrip(),
        "\n \n" + CLEAN.replace("\n", "  \n\n  ") + "# end",
    ],
    ids=["byte-order mark", "CRLF", "CR", "tabs", "no-break spaces", "no last newline", "blank lines"],
)
def test_files_as_people_save_them(text, tmp_path):
    (tmp_path / "model.fg").write_bytes(text.encode())
    (tmp_path / "outer.fg").write_text('import "model.fg"')
    for model in (fgc.compile(text), fgc.load(tmp_path / "model.fg"), fgc.load(tmp_path / "outer.fg")):
        assert model.given().log_z().value == pytest.approx(log(2 + 2 * e))


def test_imports_are_found_beside_the_file_that_names_them(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "base.fg").write_text("const k = 2\ndomain D = {p, q}\ndef scaled(x) = k * x")
    (tmp_path / "parts" / "more.fg").write_text('import "base.fg"\ndef twice(x) = 2 * scaled(x)')
    text = 'import "parts/more.fg"\nimport "parts/base.fg"\nconst k = 9\nvar a: D\nfactor: twice(a == p) + k'
    (tmp_path / "model.fg").write_text(text)
    expected = pytest.approx(9 + log(1 + e**4))
    assert fgc.load(tmp_path / "model.fg").given().log_z().value == expected
    assert Oracle(text, folder=tmp_path).log_z() == expected


@pytest.mark.parametrize("kind", ["{1, 2}", "{2, 1}"])
def test_a_label_is_never_taken_for_a_position(kind, tmp_path):
    model = fgc.compile(f"domain D = {kind}\nvar y[2]: D\nweight w[D]\nfactor for i: w[y[i]]")
    model.fit([{"y": [1, 1]}, {"y": [1, 2]}], l2=0).save(tmp_path / "saved.fgm")
    posterior = fgc.load(tmp_path / "saved.fgm").given({"y[0]": 2})
    assert posterior.map()["y"].tolist() == [2, 1]
    assert (posterior.sample(20, seed=0)["y"][:, 0] == 2).all()
    np.testing.assert_allclose(posterior.marginals()["y"][1, list(model.labels("y")).index(1)], 0.75, atol=1e-4)
    with pytest.raises(fgc.DataError):
        model.given({"y[0]": 0}).marginals()
