"""UAI models, evidence and results."""

import gzip
import math

import numpy as np
import pytest
from graphs import Enumerated

import fgc
from fgc.runtime.formats import networks, uai

MODEL = """MARKOV
3
2 3 1
4
1 0
2 1 0
0
2 2 1

2 0.25 7.5e-1
6 1 2
  3 4
  0 6
1 10
3 1 1 2
"""


def saved(tmp_path, text, name="model.uai"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return tmp_path / name


def test_the_last_variable_as_written_changes_fastest(tmp_path):
    network = uai.read(saved(tmp_path, MODEL))
    assert (network.names, network.labels) == (("x0", "x1", "x2"), (range(2), range(3), range(1)))
    problem = networks.problem(network)
    weights = np.exp(Enumerated(problem.graph, problem.theta).scores).reshape(2, 3)
    np.testing.assert_allclose(weights, 10 * np.array([[0.25], [0.75]]) * [[1, 3, 0], [2, 4, 6]] * [1, 1, 2])


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + MODEL.replace("\n", "\r\n"),
        MODEL.replace("\n", "\t").lower().strip(),
        "# a comment\n" + MODEL.replace("\n4\n", "\n4 # factors\n"),
        gzip.compress(MODEL.encode()),
    ],
    ids=["windows", "one line", "comments", "packed"],
)
def test_files_as_people_save_them(tmp_path, content):
    clean = uai.read(saved(tmp_path, MODEL))
    other = uai.read(saved(tmp_path, content, "other.uai" + ".gz" * isinstance(content, bytes)))
    assert np.array_equal(other.log_values, clean.log_values)
    assert np.array_equal(other.scope, clean.scope)


def test_another_encoding_is_named_and_not_guessed(tmp_path):
    path = saved(tmp_path, MODEL.encode("utf-16"))
    with pytest.raises(fgc.DataError, match="`encoding` option"):
        uai.read(path)
    assert len(uai.read(path, "utf-16").names) == 3


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (MODEL, " \n", "is empty"),
        ("MARKOV", "MARKOW", "row 1: a UAI model starts with MARKOV or BAYES, not `MARKOW`"),
        ("2 3 1\n", "2 0 1\n", "row 3: expected the variables' numbers of states, but found 0"),
        ("\n3\n", "\n3000000000000\n", "row 15: the file ends before the end of the variables' numbers of states"),
        ("\n4\n", "\n4000000000000\n", "the file ends before the end of the factors' variables"),
        ("2 1 0\n", "2 1 3\n", "row 6: expected a variable's number, from 0 to 2, but found 3"),
        ("2 1 0\n", "2 1 1\n", "row 6: expected a variable that the factor does not have yet, but found 1"),
        ("2 1 0\n", "-2 1 0\n", "row 6: expected a factor's number of variables, but found -2"),
        ("6 1 2", "5 1 2", "row 11: expected 6, the length of the table of factor 1, but found 5"),
        ("0.25", "0,25", "row 10: `0,25` is not a finite number"),
        ("0.25", "nan", "row 10: `nan` is not a finite number"),
        ("0.25", "-0.25", "row 10: expected a table's entry, which cannot be negative, but found -0.25"),
        ("3 1 1 2\n", "3 1 1", "row 15: the file ends before the end of the tables"),
        ("3 1 1 2\n", "3 1 1 2\n9", "row 16: the file goes on after the last table"),
    ],
)
def test_a_fault_is_told_with_its_row(tmp_path, old, new, message):
    with pytest.raises(fgc.DataError) as caught:
        uai.read(saved(tmp_path, MODEL.replace(old, new)))
    assert message in str(caught.value)
    assert "model.uai" in str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        "MARKOV 1 100000000000 0",
        "MARKOV 200 " + "16000000 " * 200 + "0",
        f"MARKOV 2000 {'2 ' * 2000} 1 2000 {' '.join(map(str, range(2000)))} 1e300 1 1",
    ],
    ids=["states", "variables", "table"],
)
def test_a_header_that_promises_too_much_is_refused_before_anything_is_allocated(tmp_path, text):
    with pytest.raises(fgc.Error):
        uai.read(saved(tmp_path, text))


@pytest.mark.parametrize(
    ("text", "evidence"),
    [("2 5 1 0 2", {5: 1, 0: 2}), ("1\n2 5 1 0 2", {5: 1, 0: 2}), ("1 4 1", {4: 1}), ("0", {}), ("1\n0", {}), ("", {})],
)
def test_both_dialects_of_evidence(tmp_path, text, evidence):
    assert uai.read_evidence(saved(tmp_path, text)) == evidence
    uai.write_evidence(tmp_path / "again.evid", evidence)
    assert uai.read_evidence(tmp_path / "again.evid") == evidence


@pytest.mark.parametrize("text", ["2 5 1", "2 5 1 5 0", "1 5 -1", "1 5 0.5", "2\n1 0 1\n1 0 0", "2\n1 0 1\n2 0 0 1 1"])
def test_bad_evidence(tmp_path, text):
    with pytest.raises(fgc.DataError, match="row"):
        uai.read_evidence(saved(tmp_path, text))


def test_results(tmp_path):
    path = tmp_path / "result"
    uai.write_log_z(path, math.log(100))
    assert path.read_text() == "PR\n2.0\n"
    uai.write_marginals(path, [np.array([0.25, 0.75]), np.ones(1)])
    assert path.read_text() == "MAR\n2 2 0.25 0.75 1 1.0\n"
    uai.write_map(path, np.array([1, 0]))
    assert path.read_text() == "MAP\n2 1 0\n"


def test_bayes_rows_that_are_no_distribution_warn(tmp_path, recwarn):
    (tmp_path / "m.uai").write_text("BAYES 2 2 3 3 0 1 0 2 0 1  1 2  2 0.3 0.7  6 0.1 0.3 0.6 0.33 0.33 0.33")
    fgc.load(tmp_path / "m.uai")
    assert not recwarn
    (tmp_path / "m.uai").write_text("BAYES 2 2 2 2 1 0 2 0 1  2 0.3 0.7  4 0.1 0.6 0.9 0.4")
    with pytest.raises(fgc.DataError, match="child changes slowest"):
        fgc.load(tmp_path / "m.uai")
    (tmp_path / "m.uai").write_text("BAYES 2 2 2 2 1 0 2 0 1  2 0.3 0.7  4 0.1 0.6 0.5 0.5")
    with pytest.warns(fgc.ModelWarning, match="tables of x1 do not sum to 1"):
        fgc.load(tmp_path / "m.uai")


def test_lg_tables_hold_natural_logarithms(tmp_path):
    (tmp_path / "m.LG").write_text("MARKOV 1 4 1 1 0 4 -0.5 -inf 1000 0")
    scores = fgc.load(tmp_path / "m.LG").given().max_marginals()["x0"]
    np.testing.assert_allclose(scores, [-0.5, -np.inf, 1000, 0])
    (tmp_path / "m.LG").write_text("MARKOV 1 2 1 1 0 2 -inf inf")
    with pytest.raises(fgc.DataError, match="`inf` is not a finite number"):
        fgc.load(tmp_path / "m.LG")


@pytest.mark.parametrize(
    ("words", "query", "result"),
    [
        ("map -o m.MPE", "", "MPE 3 0 1 1"),
        ("map x2 x1 x0 -o m.MAP", "", "MAP 3 0 1 1"),
        ("map x0 -o m.MMAP", "", "MMAP 1 0 1"),  # 2 + 2 is more than 0 + 3
        ("map --data m.query -o m.MMAP", "2 2 0", "MMAP 2 2 1 0 1"),
        ("map --data m.query --observe x2=0 -o m.MMAP", "\ufeff2\r\n0\t2\r\n", "MMAP 2 0 1 2 0"),
        ("logz --data m.query -o m.PR", "1 0", f"PR {np.log10(70)}"[:8]),
        ("map x0 -o m.MAP", "", "the result for some is a .MMAP file"),
        ("marginals x0 -o m.MAR", "", "holds every variable"),
        ("map x0 --data m.query", "1 0", "no others may be given"),
        ("map --data m.query", "1 3", "a variable's number, from 0 to 2"),
        ("map --data m.query", "2 1 1", "does not have yet"),
        ("map --data m.query", "1 0 1", "goes on after its 1 variables"),
        ("map --data m.query", "0", "expected the number of query variables"),
    ],
)
def test_the_competitions_tasks(tmp_path, monkeypatch, capsys, words, query, result):
    from fgc.cli import main

    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.uai").write_text("MARKOV 3 2 2 2 2 2 0 1 1 2  4 0 3 2 2  2 1 9")
    (tmp_path / "m.query").write_text(query, "utf-8")
    failed = main(["query", "m.uai", *words.split()])
    assert result in (
        capsys.readouterr().err if failed else " ".join((tmp_path / words.split()[-1]).read_text().split())
    )
    assert bool(failed) != result.split()[0].isupper()
