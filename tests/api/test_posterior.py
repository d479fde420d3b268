"""What `Posterior` adds to the engines: names, labels, evidence and warnings."""

import math
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import networkx as nx
import numpy as np
import pytest
from oracle import Oracle

import fgc

TEXT = """
domain Sky = {sun, fog, rain}
var y[3]: Sky
var wet: bool
const T[Sky, Sky] = [[1, 0, -1], [0.5, 0.2, 0], [-2, 0, 1.5]]
factor link for i: T[y[i], y[i+1]]
factor drip: 2 * (wet == (y[2] == rain))
require: y[0] != rain or y[1] != sun
"""
EVIDENCE = {"y[1]": "fog", "y[2]": {"sun", "rain"}}
MODEL = fgc.compile(TEXT)


def test_observed_variables_are_point_masses_and_entries_can_be_looked_up():
    found, expected = MODEL.given(EVIDENCE).marginals(), Oracle(TEXT, evidence=EVIDENCE).marginals()
    assert found["y"] == pytest.approx(expected["y"])
    assert found["y[1]"].tolist() == [0, 1, 0]
    assert list(MODEL.given().marginals("y[2]", "wet")) == ["y[2]", "wet"]
    assert "z" not in found
    with pytest.raises(fgc.Error, match="no `z`"):
        found["z"]


def test_labels_come_back_in_their_own_types():
    posterior = fgc.compile("var a: {2, 1}\nvar b[2]: bool\nvar c: -1..1\nvar d[2]: {x, 7}").given(
        a=1, c=-1, d=["x", 7]
    )
    best, draws = posterior.map(), posterior.sample(3, seed=0)
    assert [(best[name], type(best[name])) for name in "ac"] == [(1, int), (-1, int)]
    assert (best["b"].dtype, best["d"].tolist(), draws["a"].tolist()) == (bool, ["x", 7], [1, 1, 1])
    assert draws["b[1]"].shape == (3,)
    assert posterior.marginals()["a"].tolist() == [0, 1]


def test_a_factor_s_marginals_are_the_joint_tables_of_its_instances():
    posterior = MODEL.given(EVIDENCE)
    found = posterior.factor_marginals("link")
    assert list(found.axes) == ["i", "y (1)", "y (2)"]
    for i in range(2):
        assert found.table[i] == pytest.approx(Oracle(TEXT, evidence=EVIDENCE).joint(f"y[{i}]", f"y[{i + 1}]"))
    assert posterior.factor_marginals("drip").table == pytest.approx(posterior.joint("wet", "y[2]").table)


def test_scores_and_log_probabilities():
    posterior, assignment = MODEL.given(EVIDENCE), {"y": ["sun", "fog", "rain"], "wet": True}
    assert posterior.scores(assignment) == {"link": 0.0, "drip": 2.0, "line 8": 0.0}
    assert posterior.score({"y[0]": "fog", "y[2]": "sun", "wet": True}) == pytest.approx(0.7)
    assert posterior.score({"y": ["rain", "sun", "sun"], "wet": True}) == -math.inf
    assert posterior.log_prob(assignment).value == pytest.approx(2 - Oracle(TEXT, evidence=EVIDENCE).log_z())
    assert math.exp(posterior.log_prob({"y[0]": {"sun", "fog"}}).value) == pytest.approx(
        posterior.marginals()["y"][0, :2].sum()
    )
    assert [posterior.log_prob({name: "fog" if name == "y[2]" else "sun"}).value for name in EVIDENCE] == [
        -math.inf
    ] * 2
    with pytest.raises(fgc.DataError, match=r"no label to `y\[0\]`"):
        posterior.score({"wet": True})


def test_graphs():
    ground = MODEL.given(EVIDENCE).graph()
    assert nx.is_bipartite(ground)
    scopes = sorted(sorted(ground[node]) for node, kind in ground.nodes(data="kind") if kind == "factor")
    assert scopes == [["wet", "y[2]"], ["y[0]", "y[1]"], ["y[0]", "y[1]"], ["y[1]", "y[2]"]]
    assert [name for name, seen in ground.nodes(data="observed") if seen] == ["y[1]"]
    assert set(MODEL.graph()["factor", 1]) == {"y", "wet"}
    counted = fgc.compile("var y[4]: bool\nrequire: count(y[i] for i) == 2").given().graph()
    assert counted.degree["factor", 0] == 4


def test_weights_that_were_never_set_warn():
    model = fgc.compile("var a: bool\nweight w, v = 1\nfactor: (w + v) * a")
    with pytest.warns(fgc.ModelWarning, match="count as 0: w$"):
        assert model.given().log_z().value == pytest.approx(math.log(1 + math.e))
    assert model.with_weights(w=1).given().log_z().value == pytest.approx(math.log(1 + math.e**2))


def test_data_that_changes_later_changes_no_answer():
    scores = np.zeros((2, 2))
    posterior = fgc.compile("size n\ndata U[n, 2]: real\nvar y[n]: 2\nfactor for i: U[i, y[i]]").given(U=scores)
    scores[0, 0] = 5
    posterior.marginals()["y"][:] = 9
    assert posterior.marginals()["y"].tolist() == [[0.5, 0.5]] * 2


@pytest.mark.parametrize("query", ["marginals", "map", "sample", "log_z", "max_marginals"])
def test_results_pickle_and_print(query):
    result = getattr(MODEL.given(EVIDENCE), query)()
    assert repr(pickle.loads(pickle.dumps(result))) == repr(result)


def draws(seed):
    return MODEL.given().sample(20, seed=seed, method="gibbs", sweeps=300, threads=2)["y"].tolist()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_queries_are_safe_from_threads_and_after_fork():
    expected = list(map(draws, range(4)))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(draws, range(4))) == expected
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map(draws, range(4)) == expected


def test_evidence_in_a_misspelt_column_warns(tmp_path):
    (tmp_path / "seen.csv").write_text("rain,wett\n1,0\n")
    with pytest.warns(fgc.ModelWarning, match="did you mean `wet`"):
        fgc.compile("var rain, wet: bool").given(tmp_path / "seen.csv")


def test_an_estimate_formats_as_its_number():
    assert f"{fgc.compile('var a: bool').given().log_z():.3f}" == "0.693"


def test_fitting_a_model_without_weights_warns():
    with pytest.warns(fgc.ModelWarning, match="declares no `weight`"):
        fgc.compile("var a: bool").fit({"a": [1, 0]})
