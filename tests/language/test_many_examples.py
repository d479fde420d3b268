"""Random programs on several examples of different sizes: likelihood, prediction, and the gradient behind a fit."""

import itertools
import random
import re

import numpy as np
import pytest
from agreement import assert_marginals, close, model_of, on_programs

pytestmark = pytest.mark.usefixtures("interpreted")

L2 = 0.3


def examples_of(made, count, hidden):
    """(data, evidence) pairs, with labels drawn from the model, of which that share are missing or widened to a set."""
    rng, examples = random.Random(0), []

    def blurred(value, labels):
        if isinstance(value, list):
            return [blurred(item, labels) for item in value]
        return rng.choice([None, {value, rng.choice(labels)}]) if rng.random() < hidden else value

    for data in [made.data, *(made.redraw() for _ in range(count - 1))]:
        oracle = made.oracle(data=data, evidence={})
        if oracle.log_z() > -np.inf:
            drawn = oracle.assignment(rng.choices(range(len(oracle.p)), oracle.p)[0])
            labels = {cell[0]: domain for cell, domain in oracle.domain.items()}
            examples.append((data, {name: blurred(value, labels[name]) for name, value in drawn.items()}))
    return examples


def merged(examples):
    return [data | evidence for data, evidence in examples]


def weights_of(model, made):
    """As the oracle takes them."""
    weights = dict(model.weights)
    for name in weights:
        if isinstance(given := made.weights.get(name), dict):
            axes = re.search(rf"weight {name}\[(.*)\]", made.text)[1].count("text")
            states = {key[axes:] for key in given} or {key[axes:] for key, _ in model.ranked(name)}
            keys = itertools.product(model.keys(name), sorted(states, key=str))
            weights[name] = {(*key, *state): model.weight(name, *key, *state) for key, state in keys}
    return weights


def objective(made, examples, weights):
    nll = np.mean([made.oracle(data=data, evidence=seen, weights=weights).nll() for data, seen in examples])
    for name, value in weights.items():
        entries = list(value.values()) if isinstance(value, dict) else value
        nll += L2 / 2 * np.square(np.triu(entries) if f"symmetric weight {name}[" in made.text else entries).sum()
    return nll


def nudged(made, weights, step):
    """Along one random direction, which keeps to symmetry and leaves the entries at a bound alone."""
    rng, moved = np.random.default_rng(0), {}
    for name, value in weights.items():
        if isinstance(value, dict):
            moved[name] = {key: entry + step * rng.normal() for key, entry in value.items()}
            continue
        direction = rng.normal(size=value.shape)
        if f"symmetric weight {name}[" in made.text:
            direction = direction + direction.swapaxes(-1, -2)
        if re.search(rf"weight {name}\b.* >= 0", made.text):
            assert (value >= 0).all()
            direction = direction * (value > 1e-3)
        moved[name] = value + step * direction
    return moved


def check_answers(made):
    examples = examples_of(made, 4, hidden=0.4)
    model = model_of(made.text, made.data, made.weights, made.consts)
    oracles = [made.oracle(data=data, evidence=evidence) for data, evidence in examples]
    close(model.nll(merged(examples)), np.mean([oracle.nll() for oracle in oracles]))
    for best, oracle in zip(model.predict(merged(examples), keep=True), oracles, strict=True):
        close([best.score, oracle.scores[oracle.row(best)]], oracle.map()[1])
    for found, oracle in zip(model.predict_marginals(merged(examples), keep=True), oracles, strict=True):
        assert_marginals(found, oracle)


def check_fit(made, hidden):
    """Only a right gradient stops where finite differences of the enumerated objective are zero."""
    if "weight" not in made.text:
        return
    examples = examples_of(made, 3, hidden)
    model = model_of(made.text, made.data, made.weights, made.consts)
    fitted = model.fit(merged(examples), l2=L2, tol=1e-10, method="exact", seed=0)
    weights = weights_of(fitted, made)
    close(fitted.training.objective, objective(made, examples, weights))
    ahead, behind = (objective(made, examples, nudged(made, weights, step)) for step in (1e-5, -1e-5))
    close((ahead - behind) / 2e-5, 0, 1e-3)


@on_programs(20, assignments=100)
def test_each_example_gets_its_own_answer(made):
    check_answers(made)


@pytest.mark.parametrize("hidden", [0, 0.4])
@on_programs(10, weights=True, assignments=50)
def test_a_fit_ends_where_the_gradient_is_zero(hidden, made):
    check_fit(made, hidden)
