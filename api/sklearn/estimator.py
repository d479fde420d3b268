"""The estimator: a classifier if the model has one label for each example, and otherwise a structured predictor."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.utils import ClassifierTags
from sklearn.utils.validation import check_is_fitted, column_or_1d

from fgc import loading
from fgc.base.arrays import Array, as_numpy, floats
from fgc.base.errors import Error, ModelWarning, OptionError, listing
from fgc.compiler.schema import Axis, Field, spelling
from fgc.model import Model
from fgc.runtime.data.alignment import Aligner
from fgc.runtime.data.frames import eager, is_frame
from fgc.sklearn.classes import Classes, decoded, distinct, encoding
from fgc.sklearn.features import Examples, InputError, examples_of, takes_matrix

if TYPE_CHECKING:
    BaseEstimator = object
else:
    from sklearn.base import BaseEstimator


class Estimator(BaseEstimator):
    """A model as a scikit-learn estimator.

    `model` is a Model, a model's text, or a path. `y` holds the variable `target`, by default the only one. Each item
    of `X` is one example's data: a mapping by name or, if the model has one data name, its value. `options` holds any
    other option of `fit`, and `predict_options` those of queries.
    """

    _classes: Classes | None = None  # unless the target's labels differ from one example to the next
    _coded = False  # whether `y` held codes for the labels

    def __init__(
        self,
        model: Model | str | os.PathLike[str],
        *,
        target: str | None = None,
        consts: Mapping[str, Any] | None = None,
        objective: str = "likelihood",
        l2: Any = None,
        l1: Any = None,
        iterations: int | None = None,
        seed: int | None = None,
        options: Mapping[str, Any] | None = None,
        predict_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.model, self.target, self.consts, self.objective = model, target, consts, objective
        self.l2, self.l1, self.iterations, self.seed = l2, l1, iterations, seed
        self.options, self.predict_options = options, predict_options

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()  # type: ignore[misc]
        tags.target_tags.required = True
        with suppress(Error, TypeError), warnings.catch_warnings(action="ignore", category=ModelWarning):  # `fit` tells
            model = self.model_ if hasattr(self, "model_") else self._unfitted()
            tags.input_tags.sparse = takes_matrix(model._program.schema, _fixed_sizes(model))
            if _classifies(model, self._target(model)):
                tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        return tags

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Estimator:
        """Fits the weights, and returns the estimator.

        Without `y`, the items of `X` are mappings or rows that hold the variables too.
        """
        model = self._unfitted()
        target = self._target(model)
        for name in [name for name in vars(self) if name.endswith("_")]:  # of an earlier fit
            delattr(self, name)
        examples = examples_of(X, model._program.schema, _fixed_sizes(model), self, reset=True)
        if y is None and all(map(set(_variables(model)).isdisjoint, examples)):
            raise InputError("this estimator requires y to be passed, but the target y is None, and X holds no labels")
        labels = _labels(model, target, examples, y)
        given = distinct(labels, len(target.axes))
        if y is not None and not target.axes:
            _require_classes(given)
        codes = encoding(target, model._parameters, given)
        if codes:
            labels = decoded(labels, codes, len(target.axes) + 1)
        own = {name: getattr(self, name) for name in ("objective", "l2", "l1", "iterations", "seed")}
        weights = None if sample_weight is None else floats(sample_weight)
        if weights is not None and not weights.any():
            raise InputError("every sample weight is zero")
        fitted = model.fit(
            examples if y is None and not codes else _with(examples, target, labels),
            **{**own, "example_weights": weights, **(self.options or {})},
        )
        self.model_, self.target_, self._classes, self._coded = fitted, target.name, None, bool(codes)
        if isinstance(target.type, Axis) and target.type.sizes <= fitted._parameters.sizes.keys():
            self._classes = Classes.of(target, fitted._parameters, given, codes)
            self.classes_ = self._classes.values
        return self

    def predict(self, X: Any) -> Array:
        """The likeliest class of each example or, for a target with axes, the best labelling of each."""
        return self._predict(self._examples(X))

    def predict_proba(self, X: Any) -> Array:
        """Each entry's marginal probabilities, along a last axis over `classes_`."""
        return self._marginals(self._examples(X))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The share of labelled entries that `predict` gets right. An entry weighs as its example does."""
        examples, target = self._examples(X), self._fitted_target()
        labels = _labels(self.model_, target, examples, y)
        if target.axes and sample_weight is None and not self._coded:
            return float(self._ask("evaluate", _with(examples, target, labels)).accuracy)
        weights = np.ones(len(labels)) if sample_weight is None else column_or_1d(sample_weight, dtype=np.float64)
        right = total = 0.0
        for weight, truth, found in zip(weights, labels, self._predict(examples), strict=True):
            for wanted, label in zip(np.asarray(truth, object).flat, np.ravel(found).tolist(), strict=True):
                if allowed := distinct([wanted], 0):
                    right += weight * (label in allowed or spelling(label) in map(spelling, allowed))
                    total += weight
        if not total:
            raise InputError(f"the examples give no label to `{target.name}`")
        return float(right / total)

    def _unfitted(self) -> Model:
        if isinstance(self.model, Model):
            if self.consts:
                raise OptionError("`consts` needs the model as text or as a path")
            return self.model
        if isinstance(self.model, str) and "\n" in self.model:
            return loading.compile(self.model, self.consts)
        return loading.load(self.model, self.consts)

    def _target(self, model: Model) -> Field:
        variables = _variables(model)
        name = self.target or (next(iter(variables)) if len(variables) == 1 else "")
        if name not in variables:
            raise OptionError(f"`target` must name the variable to predict: one of {listing(variables)}")
        return variables[name]

    def _fitted_target(self) -> Field:
        return self.model_._program.schema.fields[self.target_]

    def _examples(self, X: Any) -> Examples:
        check_is_fitted(self, "model_")
        return examples_of(X, self.model_._program.schema, _fixed_sizes(self.model_), self, reset=False)

    def _ask(self, question: str, examples: Examples) -> Any:
        options = {"seed": self.seed, **(self.predict_options or {})}
        return getattr(self.model_, question)(examples, self.target_, **options)

    def _predict(self, examples: Examples) -> Array:
        target = self._fitted_target()
        if self._classes and not target.axes:  # other variables are summed out, so that it agrees with `predict_proba`
            best: Array = self.classes_[self._marginals(examples).argmax(axis=1)]
            return best
        found = [result[target.name] for result in self._ask("predict", examples)]
        return self._stacked(list(map(self._classes.named, found)) if self._classes else found, *target.axes)

    def _marginals(self, examples: Examples) -> Array:
        target, order = self._fitted_target(), self._classes.positions if self._classes else slice(None)
        assert isinstance(target.type, Axis)
        found = [result[target.name][..., order] for result in self._ask("predict_marginals", examples)]
        return self._stacked(found, *target.axes, target.type)

    def _stacked(self, values: list[Any], *axes: Axis) -> Array:
        """One array, of objects if the examples' shapes may differ: scikit-learn concatenates and indexes results."""
        if all(axis.sizes <= _fixed_sizes(self.model_) for axis in axes):
            return np.array(values)
        return np.fromiter(values, object, len(values))


def _variables(model: Model) -> dict[str, Field]:
    return {name: field for name, field in model._program.schema.fields.items() if field.role != "data"}


def _fixed_sizes(model: Model) -> set[str]:
    """The sizes that all examples share: those that were set, and those that shape a weight."""
    axes = [axis for weight in model._program.weights.values() for axis in weight.label_axes]
    return set(model._parameters.sizes).union(*(axis.sizes for axis in axes))


def _classifies(model: Model, target: Field) -> bool:
    return not target.axes and isinstance(target.type, Axis) and target.type.sizes <= _fixed_sizes(model)


def _labels(model: Model, target: Field, examples: Examples, y: Any) -> list[Any]:
    """Each example's value of the target, from `y` or else from the example."""
    if y is None:
        return [example.get(target.name) for example in examples]
    y = eager(y)
    if target.axes and not any(axis.open for axis in target.axes):
        y = Aligner(model._program.schema).value(target, y)
    if is_frame(y) or not isinstance(y, Iterable):
        y = as_numpy(np.asarray(as_numpy(y)))
    if not target.axes and isinstance(y, np.ndarray):
        y = column_or_1d(y, warn=True) if y.ndim != 1 else y
    labels = list(y)
    if len(labels) != len(examples):
        raise InputError(f"X holds {len(examples)} examples, and y {len(labels)}")
    return labels


def _require_classes(given: list[Any]) -> None:
    if not given:
        raise InputError("y holds no labels")
    for value in (value for value in given if isinstance(value, float) and not value.is_integer()):
        raise InputError(
            f"Unknown label type: y holds the continuous value {value}, and a variable's labels are discrete"
        )


def _with(examples: Examples, target: Field, labels: list[Any]) -> Examples:
    return [{**example, target.name: label} for example, label in zip(examples, labels, strict=True)]
