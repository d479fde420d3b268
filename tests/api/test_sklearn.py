import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.datasets import load_iris
from sklearn.ensemble import VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, log_loss
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

import fgc
from fgc.sklearn import Estimator

REGRESSION = """
size d
data x[d]: real
domain Class
var y: Class
weight w[d, Class]
factor: sum(x[k] * w[k, y] for k)
"""
WITH_BIAS = REGRESSION + "weight b[Class]\nfactor: b[y]"
BAG = "data x: bag\ndomain Class\nvar y: Class\nweight w[text, Class]\nfactor: w[x, y]"
TAGGER = """
size n
domain Tag
data features[n]: bag
var tag[n]: Tag
weight state[text, Tag], transition[Tag, Tag]
factor for i: state[features[i], tag[i]]
factor for i: transition[tag[i], tag[i+1]]
"""
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(90, 4))
CODES = (X[:, :3] + RANDOM.gumbel(size=(90, 3))).argmax(axis=1)
Y = np.array(["a", "b", "c"])[CODES]
PEER = LogisticRegression(fit_intercept=False, tol=1e-10)
L2 = 1 / len(X)  # the peer's C = 1


def closed(labels):
    return REGRESSION.replace("domain Class", f"domain Class = {labels}")


def tagged(names="DNV"):
    words = ["DNV", "DN", "NVDN", "V", "DDN", "NV"] * 2
    sentences = [[{"word": tag.lower(), "bias": 1.0} for tag in word] for word in words]
    return sentences, [[names["DNV".index(tag)] for tag in word] for word in words]


def test_the_estimator_is_scikit_learn_s_logistic_regression():
    peer = clone(PEER).fit(X, Y)
    ours = pickle.loads(pickle.dumps(clone(Estimator(REGRESSION, l2=L2)).fit(pd.DataFrame(X), Y)))
    assert ours.predict_proba(X) == pytest.approx(peer.predict_proba(X), abs=1e-4)
    assert ours.predict(X).tolist() == peer.predict(X).tolist()
    assert ours.score(X, Y) == pytest.approx(peer.score(X, Y))
    assert ours.score(X, Y, X[:, 0] ** 2) == pytest.approx(peer.score(X, Y, X[:, 0] ** 2))
    assert ours.classes_.tolist() == ["a", "b", "c"]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_scikit_learn_s_own_checks():
    results = check_estimator(Estimator(WITH_BIAS, l2=0.01))
    # scikit-learn skips this one itself unless SciPy is put in its array API mode. fgc takes numpy arrays only.
    assert {result["check_name"] for result in results if result["status"] != "passed"} <= {"check_array_api_input"}
    assert "check_classifiers_train" in {result["check_name"] for result in results}
    check_dataframe_column_names_consistency("Estimator", Estimator(WITH_BIAS, l2=0.01))


@pytest.mark.filterwarnings("ignore::fgc.ConvergenceWarning")  # one species is separable
def test_iris_scores_as_logistic_regression_does():
    iris = load_iris(return_X_y=True)
    ours, peer = (
        cross_val_score(each, *iris, cv=3) for each in (Estimator(WITH_BIAS), LogisticRegression(max_iter=999))
    )
    assert ours.mean() == pytest.approx(peer.mean(), abs=0.03)


def test_only_one_label_from_fixed_classes_makes_a_classifier():
    choice = "size n\ndata price[n]: real\nvar y: n\nweight w\nfactor: w * price[y]"
    assert [is_classifier(Estimator(text)) for text in (REGRESSION, TAGGER, choice, "var\n")] == [True, *[False] * 3]
    prices = [[1.0, 2.0], [3.0, 1.0, 2.0], [2.0, 1.0], [1.0, 2.0]]
    chooser = Estimator(choice).fit(prices, [0, 1, 1, 1])
    assert chooser.predict(prices).tolist() == [0, 1, 1, 0]
    assert [len(row) for row in chooser.predict_proba(prices)] == [2, 3, 2, 2]


def test_roc_auc_of_a_bool():
    text = "size d\ndata x[d]: real\nvar y: bool\nweight w[d]\nfactor: y * sum(x[k] * w[k] for k)"
    wanted = cross_val_score(PEER, X, CODES == 1, cv=3, scoring="roc_auc")
    for y in (CODES == 1, (CODES == 1) * 1, np.where(CODES == 1, "yes", "no")):
        assert cross_val_score(Estimator(text, l2=1 / 60), X, y, cv=3, scoring="roc_auc") == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (closed("{c, a, b}"), ["a", "b", "c"]),
        (closed("1..3"), [1, 2, 3]),
        (closed("{2, 0, 1}"), [0, 1, 2]),
        (REGRESSION, ["0", "10", "9"]),
        (REGRESSION, [-1.0, 0.0, 5.0]),
    ],
)
def test_classes_are_sorted_and_are_the_caller_s_own_values(text, names):
    y = np.array(names)[CODES]
    ours, peer = Estimator(text, l2=L2).fit(X, y), clone(PEER).fit(X, y)
    assert ours.classes_.tolist() == names and ours.classes_.dtype == y.dtype
    assert ours.predict(X).tolist() == peer.predict(X).tolist()
    assert log_loss(y, ours.predict_proba(X)) == pytest.approx(log_loss(y, peer.predict_proba(X)), abs=1e-5)
    # These two hand the estimator 0, 1, 2 in place of y.
    voted = VotingClassifier([("fgc", ours)], voting="soft").fit(X, y)
    assert voted.predict_proba(X) == pytest.approx(peer.predict_proba(X), abs=1e-4)
    found = cross_val_predict(Estimator(text, l2=1 / 60), X, y, cv=3, method="predict_proba")
    assert found == pytest.approx(cross_val_predict(PEER, X, y, cv=3, method="predict_proba"), abs=1e-4)


@pytest.mark.parametrize("axes", ["", "[1]"])
@pytest.mark.parametrize("codes", [[0, 1, 2], [0, 2, 2]])
def test_codes_are_places_in_the_declared_order(axes, codes):
    text = (
        "domain Grade = {low, medium, high}\nconst rank[Grade] = [0, 1, 2]\ndata x: real\nweight slope >= 0, b[Grade]\n"
    )
    y = "y[0]" if axes else "y"
    text += f"var y{axes}: Grade\nfactor: b[{y}] + slope * x * rank[{y}]"
    x, y = np.array([[-5.0], [0], [5]] * 3), np.array(codes * 3).reshape(-1, *[1] * bool(axes))
    ours = Estimator(text, l2=1e-3).fit(x, y)
    assert ours.predict(x).tolist() == y.tolist() and ours.score(x, y) == 1
    assert ours.model_.given(x=5).map()["y"] == "high"


def test_a_label_that_y_lacks_is_still_a_class():
    ours = Estimator(closed("{z, c, a, b}") + "factor: -50 * (y == z)", l2=L2).fit(X, Y)
    assert ours.classes_.tolist() == ["a", "b", "c", "z"]
    assert ours.predict_proba(X)[:, :3] == pytest.approx(clone(PEER).fit(X, Y).predict_proba(X), abs=1e-4)


def test_missing_labels_count_in_neither_fit_nor_score():
    ours = Estimator(REGRESSION, l2=L2).fit([*X, X[0]], [*Y, None])
    assert ours.score([*X, X[0]], [*Y, None]) == accuracy_score(Y, ours.predict(X))
    assert ours.score([{"x": X[0], "y": {"a", "b", "c"}}]) == 1


def test_a_class_is_predicted_with_hidden_variables_summed_out():
    text = "data x: real\nvar y, h: bool\nweight w\nfactor: log(3 * (not y) + y * (1 + 3 * h)) + w * x * y"
    ours = Estimator(text, target="y", l2=1.0).fit([0.0, 0.0], [False, True])
    assert ours.predict_proba([0.0])[0] == pytest.approx([6 / 11, 5 / 11])
    assert ours.predict([0.0]).tolist() == [False]


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_reordered_columns_are_read_by_name_or_refused(frame):
    table = frame({f"x{k}": X[:, k] for k in range(4)})
    backwards, wanted = table[["x3", "x2", "x1", "x0"]], clone(PEER).fit(X, Y).predict_proba(X)
    with pytest.raises(ValueError, match="same order"):
        Estimator(REGRESSION).fit(table, Y).predict(backwards)
    scalars = """
        data x0, x1, x2, x3: real
        var y: {a, b, c}
        weight w[4, {a, b, c}]
        factor: x0 * w[0, y] + x1 * w[1, y] + x2 * w[2, y] + x3 * w[3, y]
    """
    for text in (scalars, REGRESSION.replace("real", 'real from "x*"')):
        assert Estimator(text, l2=L2).fit(table, Y).predict_proba(backwards) == pytest.approx(wanted, abs=1e-4)
    with pytest.raises(ValueError, match="no column for `x3`"):
        Estimator(scalars).fit(table[["x0", "x1", "x2"]], Y)
    ours, peer = (
        make_pipeline(StandardScaler(), each).fit(table, Y) for each in (Estimator(scalars, l2=L2), clone(PEER))
    )
    assert ours.predict_proba(table) == pytest.approx(peer.predict_proba(table), abs=1e-4)


@pytest.mark.parametrize("text", [REGRESSION, BAG], ids=["vector", "bag"])
def test_sparse_input(text):
    matrix = sparse.csr_matrix(X * (abs(X) > 0.7))
    wanted, ours = clone(PEER).fit(matrix, Y).predict_proba(matrix), Estimator(text, l2=L2).fit(matrix, Y)
    for form in (matrix.tocoo(), matrix.toarray()):
        assert ours.predict_proba(form) == pytest.approx(wanted, abs=1e-4)


def test_a_huge_sparse_matrix_is_not_made_dense():
    with pytest.raises(fgc.DataError, match="bag"):
        Estimator(REGRESSION).fit(sparse.csr_array((90, 10**8)), Y)


def test_grid_search_on_feature_dicts():
    sentences, tags = tagged()
    search = GridSearchCV(Estimator(fgc.compile(TAGGER)), {"l1": [5.0, 0.0]}, cv=2).fit(sentences, tags)
    assert (search.best_params_, search.best_score_) == ({"l1": 0.0}, 1.0)
    assert [found.tolist() for found in search.predict(sentences[:2])] == tags[:2]


@pytest.mark.parametrize("names", ["DNV", ["9", "10", "0"]])
def test_sequences_from_generators_and_through_cross_val_predict(names):
    sentences, tags = tagged(names)
    assert [found.tolist() for found in cross_val_predict(Estimator(TAGGER), sentences, tags, cv=2)] == tags
    ours = Estimator(TAGGER).fit(iter(sentences), iter(tags))
    assert [ours.classes_[each.argmax(axis=1)].tolist() for each in ours.predict_proba(iter(sentences))] == tags
    assert ours.score(iter(sentences), iter(tags)) == 1
    wrong = [[names[2], *tags[0][1:]], tags[1]]
    assert ours.score(sentences[:2], wrong, sample_weight=[2, 1]) == 6 / 8
