"""XMLBIF, Hugin's NET and GeNIe's XDSL; formats by name; and what pyAgrum and pgmpy write and read."""

import itertools
import math
import warnings

import numpy as np
import pytest
from network_samples import SAMPLES

import fgc
from fgc.cli import main
from fgc.runtime import formats


def saved(tmp_path, name, text, encoding="utf-8"):
    (tmp_path / name).write_text(text, encoding, newline="")
    return tmp_path / name


@pytest.mark.parametrize("dress", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")], ids=["plain", "Windows"])
@pytest.mark.parametrize(
    ("sample", "ending"), [*zip(SAMPLES, SAMPLES, strict=True), ("xmlbif", "bif"), ("xmlbif", "XML")]
)
def test_each_format_gives_the_same_nodes(tmp_path, sample, ending, dress):
    path = saved(tmp_path, f"lawn.{ending}", dress(SAMPLES[sample]))
    assert [(n.name, n.states, n.parents, n.table.tolist()) for n in formats.read(path, formats.format_of(path))] == [
        (
            "wet",
            ("no", "yes"),
            ("rain", "hose"),
            [[1, 0], [0.6, 0.4], [0.3, 0.7], [0.2, 0.8], [0.1, 0.9], [0.05, 0.95]],
        ),
        ("rain", ("no", "yes"), (), [[0.75, 0.25]]),
        ("hose", ("0", "<5%", "größer"), ("rain",), [[0, 1, 0], [1, 0, 0]]),
    ]
    np.testing.assert_allclose(fgc.load(path).given(wet="yes").marginals()["rain"], [0.6, 0.4])


def test_xml_declares_its_encoding_and_the_option_overrides_that(tmp_path):
    declared = saved(tmp_path, "a.xdsl", SAMPLES["xdsl"].replace("UTF-8", "ISO-8859-1"), "latin-1")
    wrong = saved(tmp_path, "b.xdsl", SAMPLES["xdsl"], "cp1252")
    with pytest.raises(fgc.DataError, match="`encoding` option"):
        fgc.load(wrong)
    assert fgc.load(declared).labels("hose")[2] == fgc.load(wrong, encoding="cp1252").labels("hose")[2] == "größer"


def test_a_hugin_class_with_numbered_states(tmp_path):
    nodes = """node a { states = ("" ""); subtype = interval; state_values = (0 10 infinity); }
    node b { states = ("" ""); subtype = number; state_values = (1 2.5); }
    potential (a) { data = (0.5 0.5); } potential (b) { data = (0.5 0.5); }"""
    model = fgc.load(saved(tmp_path, "m.oobn", f"class m {{ inputs = (); {nodes} }}"))
    assert (model.labels("a"), model.labels("b")) == (["0 - 10", "10 - infinity"], ["1", "2.5"])


@pytest.mark.parametrize(
    ("ending", "old", "new", "message"),
    [
        ("xmlbif", "]>", '<!ENTITY a "aaaa"><!ENTITY b "&a;&a;">]>', "row 5: has the XML entity `a`"),
        ("xmlbif", "]>", '<!ENTITY a SYSTEM "other.txt">]>', "has the XML entity `a`"),
        ("xmlbif", "</BIF>", "", "is not well-formed XML"),
        ("xmlbif", "BIF", "ProbModelXML", "is XML whose root is `probmodelxml`"),
        ("xmlbif", 'TYPE="nature"', 'TYPE="decision"', "row 7: `wet` is of the kind `decision`"),
        ("xmlbif", "0.75 0.25", "0,75 0,25", "row 14: expected 2 probabilities, but found 4"),
        ("xmlbif", "<GIVEN>hose", "<GIVEN>house", "`house` is not a declared variable"),
        ("xmlbif", "</BIF>", "<NETWORK/></BIF>", "holds a second network"),
        ("xdsl", "deterministic", "noisymax", "row 7: `hose` is a noisymax node"),
        ("xdsl", "deterministic", "equation", "`hose` is of the kind `equation`"),
        ("xdsl", "5% 0<", "5% 1<", "`1` is not a state of `hose`"),
        ("xdsl", "</nodes>", '</nodes><dynamic numslices="3"/>', "this network is dynamic"),
        ("xdsl", "0.75 0.25", "nan 0.25", "must be finite"),
        ("net", "discrete node", "continuous node", "row 9: `rain` is of the kind `continuous node`"),
        ("net", "discrete node", "utility", "`rain` is of the kind `utility`"),
        ("net", "node hose", "instance x : other (a = b) {}\nnode hose", "row 10: has instances of classes"),
        ("net", "data = (0.75 0.25)", "model_data = (Binomial (1, 0.25))", "given by an expression"),
        ("net", "node hose", "node garden hose", "a name of one word, but found `node garden hose`"),
        ("net", "(rain |)", "(rain hose)", "a potential is of one variable"),
        ("net", "(rain |) { data = (", "(rain | wet) { data = (1 0 ", "has a cycle"),
        ("net", "0.25);", "0.25)", "row 18, column 41: expected `;`, but found `}`"),
    ],
)
def test_a_fault_is_named(tmp_path, ending, old, new, message):
    with pytest.raises(fgc.DataError) as caught:
        fgc.load(saved(tmp_path, f"m.{ending}", SAMPLES[ending].replace(old, new)))
    assert message in str(caught.value)


@pytest.mark.parametrize(("app", "warns"), [("aGrUM 3.3.1", False), ("aGrUM 4.0.0", True)])
def test_agrum_lists_the_parents_from_the_fastest(tmp_path, app, warns):
    text = SAMPLES["xdsl"].replace("GeNIe 4.0", app).replace("rain hose", "rain hose" if warns else "hose rain")
    with warnings.catch_warnings(record=True, action="always") as caught:
        wet = formats.read(saved(tmp_path, "m.xdsl", text), "xdsl")[0]
    assert (wet.parents, bool(caught)) == (("rain", "hose"), warns)


def test_a_format_is_named_where_the_ending_does_not_tell(tmp_path):
    path = saved(tmp_path, "lawn.txt", SAMPLES["net"])
    assert fgc.load(path, format="net").labels("wet") == ["no", "yes"]
    assert main(["check", str(path), "--model-format", "net"]) == 0
    with pytest.raises(fgc.ModelError, match="name its format"):
        fgc.load(path)
    with pytest.raises(fgc.OptionError, match="`netica` is not a format"):
        fgc.load(path, format="netica")
    with pytest.raises(fgc.DataError, match="is in Ergo's format"):
        fgc.load(saved(tmp_path, "m.erg", "/* 2 */"))
    assert fgc.load(saved(tmp_path, "model.txt", "var y: 2")).labels("y") == [0, 1]


def joint(model, names):
    return model.given().joint(*names).table


@pytest.mark.parametrize("ending", ["bif", "bifxml", "net", "xdsl"])
def test_what_pyagrum_writes(tmp_path, ending):
    gum = pytest.importorskip("pyagrum")
    gum.initRandom(1)
    net = gum.fastBN("a{lo|hi}->c{x|y|z}<-b[4];e[2]->c->d[2]<-a")
    gum.saveBN(net, str(tmp_path / f"m.{ending}"))
    engine = gum.LazyPropagation(net)
    engine.addJointTarget(set("abcde"))
    truth = engine.jointPosterior(set("abcde"))
    np.testing.assert_allclose(joint(fgc.load(tmp_path / f"m.{ending}"), truth.names[::-1]), truth.toarray(), atol=1e-6)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("markov", [False, True])
def test_pyagrums_uai_files_are_read_as_it_meant_them(tmp_path, markov, seed):
    gum, random, path = pytest.importorskip("pyagrum"), np.random.default_rng(seed), tmp_path / "m.uai"
    gum.initRandom(seed + 1)
    net, names = gum.MarkovRandomField() if markov else gum.BayesNet(), [f"x{k}" for k in range(6)]
    for name in names:
        net.add(name, int(random.integers(2, 4)))
    order = random.permutation(names).tolist()
    families = [[order[k], *random.permutation(order[:k])[:3].tolist()] for k in range(6)]
    for child, *parents in families:
        if markov:
            net.addFactor([child, *parents]).random()
        for parent in () if markov else parents:
            net.addArc(parent, child)
    if not markov:
        net.generateCPTs()
    (gum.saveMRF if markov else gum.saveBN)(net, str(path))
    truth = math.prod(map(net.factor, net.factors()) if markov else map(net.cpt, names), start=gum.Tensor().fillWith(1))
    np.testing.assert_allclose(joint(fgc.load(path), truth.names[::-1]), truth.normalize().toarray(), rtol=1e-4)
    if markov:
        with pytest.raises(fgc.DataError, match="lacks the comments"):
            fgc.load(saved(tmp_path, "edited.uai", path.read_text().replace("# {", "# ", 1)))


@pytest.mark.parametrize("row", [[0.33] * 3, [0.14] * 7, [0.17] * 6, [0.13] * 8, [0.3333] * 3])
@pytest.mark.parametrize("ending", ["uai", "lg", "bif", "net", "xmlbif", "xdsl"])
def test_a_rounded_row_is_no_evidence_about_its_parent(tmp_path, ending, row):
    count, table = len(row), [0.5, 0.5] + [0.0] * (len(row) - 2) + row
    states, numbers = [f"s{k}" for k in range(count)], " ".join(map(str, table))
    with np.errstate(divide="ignore"):
        logs = " ".join(map(str, np.log(table)))
    outcomes, ids = ("".join(map(form.format, states)) for form in ("<OUTCOME>{}</OUTCOME>", '<state id="{}"/>'))
    text = {
        "uai": f"BAYES 2 2 {count} 2 1 0 2 0 1 2 0.5 0.5 {2 * count} {numbers}",
        "lg": f"BAYES 2 2 {count} 2 1 0 2 0 1 2 {np.log(0.5)} {np.log(0.5)} {2 * count} {logs}",
        "bif": f"""network n {{}} variable x0 {{ type discrete [2] {{a, b}}; }}
            variable x1 {{ type discrete [{count}] {{{", ".join(states)}}}; }} probability (x0) {{ table 0.5, 0.5; }}
            probability (x1 | x0) {{ (a) {str(table[:count])[1:-1]}; (b) {str(row)[1:-1]}; }}""",
        "net": f"""net {{}} node x0 {{ states = ("a" "b"); }} node x1 {{ states = ("{'" "'.join(states)}"); }}
            potential (x0) {{ data = (0.5 0.5); }} potential (x1 | x0) {{ data = ({numbers}); }}""",
        "xmlbif": f"""<BIF VERSION="0.3"><NETWORK><VARIABLE><NAME>x0</NAME><OUTCOME>a</OUTCOME><OUTCOME>b</OUTCOME>
            </VARIABLE><VARIABLE><NAME>x1</NAME>{outcomes}</VARIABLE><DEFINITION><FOR>x0</FOR><TABLE>0.5 0.5</TABLE>
            </DEFINITION><DEFINITION><FOR>x1</FOR><GIVEN>x0</GIVEN><TABLE>{numbers}</TABLE></DEFINITION>
            </NETWORK></BIF>""",
        "xdsl": f"""<smile><nodes><cpt id="x0"><state id="a"/><state id="b"/><probabilities>0.5 0.5</probabilities>
            </cpt><cpt id="x1">{ids}<parents>x0</parents><probabilities>{numbers}</probabilities></cpt>
            </nodes></smile>""",
    }[ending]
    found = fgc.load(saved(tmp_path, f"m.{ending}", text)).given().marginals()
    assert (found["x0"][0], found["x1"][-1]) == pytest.approx((0.5, 0.5 / count), abs=1e-12)


@pytest.mark.parametrize("kind", ["BIF", "XMLBIF", "NET", "XDSL"])
def test_what_pgmpy_writes(tmp_path, kind):
    readwrite, models = pytest.importorskip("pgmpy.readwrite"), pytest.importorskip("pgmpy.models")
    net = models.DiscreteBayesianNetwork.get_random(3, 1, n_states={"X_0": 2, "X_1": 3, "X_2": 4}, seed=1)
    getattr(readwrite, f"{kind}Writer")(net).write(str(tmp_path / f"m.{kind}"))
    first, second, third = (cpd.to_factor() for cpd in net.cpds)
    truth = first * second * third
    np.testing.assert_allclose(joint(fgc.load(tmp_path / f"m.{kind}"), truth.variables), truth.values, atol=1e-7)


AWKWARD = """
domain Odd = {"<5", ">=7.5", "größe", "北", "京", "a b", "a_b", "table", "1.5", "1e3", "x}; //", "\\"", -1}
var y[2]: bool
var type: Odd
var y_0: 1
factor: 1.0 * (y[0] == y[1]) + 2 * (type == "a b") * y[1] + y_0
"""


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("reader", ["fgc", "pyagrum", "pgmpy"])
def test_a_written_bif_file_loads_everywhere(tmp_path, reader):
    model, path = fgc.load(saved(tmp_path, "m.fg", AWKWARD)), str(tmp_path / "m.bif")
    assert main(["convert", str(tmp_path / "m.fg"), path]) == 0
    truth = joint(model, ["y[0]", "y[1]", "type"])
    if reader == "fgc":
        again = fgc.load(path)
        assert (again.labels("type"), again.labels("y_0")) == (list(map(str, model.labels("type"))), ["0"])
        found = joint(again, ["y[0]", "y[1]", "type"])
    elif reader == "pyagrum":
        engine, names = pytest.importorskip("pyagrum").LazyPropagation, ["type_2", "y_1", "y_0_2"]
        engine = engine(pytest.importorskip("pyagrum").loadBN(path))
        engine.addJointTarget(set(names))
        found = engine.jointPosterior(set(names)).reorganize(names).toarray()
    else:
        net = pytest.importorskip("pgmpy.readwrite").BIFReader(path).get_model()
        assert net.check_model()
        *_, table = itertools.accumulate((cpd.to_factor() for cpd in net.cpds), lambda a, b: a * b)
        found = table.values.transpose([table.variables.index(n) for n in ("y_0_2", "y_1", "type_2", "y_0")])[..., 0]
    np.testing.assert_allclose(found, truth, atol=1e-7)
