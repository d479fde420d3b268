"""Any fgc model as a scikit-learn estimator."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from fgc import loading
from fgc.base.errors import DataError, OptionError
from fgc.base.extras import optional
from fgc.model import Model

if TYPE_CHECKING:
    BaseEstimator = object
else:
    BaseEstimator = optional("sklearn.base", "sklearn").BaseEstimator


class Estimator(BaseEstimator):
    """`model` is a Model, a model's text, or a path. `y` holds the variable `target`, by default the only one.

    Each item of `X` is one example's data: a mapping by name or, if the model has one data name, its value.
    `options` holds any other option of `fit`, and `predict_options` those of queries.
    """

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

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Estimator:
        """Without `y`, the items of `X` are mappings that hold the variables too."""
        model = self.model
        if not isinstance(model, Model):
            model = (
                loading.compile(model, self.consts)
                if isinstance(model, str) and "\n" in model
                else loading.load(model, self.consts)
            )
        elif self.consts:
            raise OptionError("`consts` needs the model as text or as a path")
        variables = [name for name, field in model._program.schema.fields.items() if field.role == "var"]
        target = self.target or (variables[0] if len(variables) == 1 else "")
        if target not in variables:
            raise OptionError(f"`target` must name the variable to predict: one of {', '.join(variables)}")
        own = {name: getattr(self, name) for name in ("objective", "l2", "l1", "iterations", "seed")}
        self.model_ = model.fit(
            _examples(model, X, y, target), **{**own, "example_weights": sample_weight, **(self.options or {})}
        )
        self.target_ = target
        if not self.model_._program.schema.fields[target].type.sizes:  # type: ignore[union-attr]
            self.classes_ = np.array(self.model_.labels(target))
        return self

    def predict(self, X: Any) -> Any:
        """An array for a single variable; otherwise a list with one for each example."""
        return self._collected(self._ask("predict", X))

    def predict_proba(self, X: Any) -> Any:
        """As `predict`, with a last axis over `classes_`."""
        return self._collected(self._ask("predict_marginals", X))

    def score(self, X: Any, y: Any = None) -> float:
        """The share of entries that are decoded right."""
        return float(self._ask("evaluate", X, y).accuracy)

    def _ask(self, question: str, X: Any, y: Any = None) -> Any:
        optional("sklearn.utils.validation", "sklearn").check_is_fitted(self)
        options = {"seed": self.seed, **(self.predict_options or {})}
        return getattr(self.model_, question)(_examples(self.model_, X, y, self.target_), self.target_, **options)

    def _collected(self, results: list[Any]) -> Any:
        values = [result[self.target_] for result in results]
        return values if self.model_._program.schema.fields[self.target_].axes else np.array(values)


def _examples(model: Model, X: Any, y: Any, target: str) -> list[dict[str, Any]]:
    names = [name for name, field in model._program.schema.fields.items() if field.role == "data"]
    if hasattr(X, "columns"):  # a data frame: its columns are the names, or one row of features
        by_name = set(names) <= set(X.columns)
        X = (
            [dict(zip(names, row, strict=True)) for row in zip(*(X[n] for n in names), strict=True)]
            if by_name
            else X.to_numpy()
        )
    whole = len(names) != 1
    examples = [
        dict(x) if isinstance(x, Mapping) and (whole or names[0] in x) else None if whole else {names[0]: x} for x in X
    ]
    found = [example for example in examples if example is not None]
    if len(found) < len(examples):
        raise DataError(f"each item of X must be a mapping, since the model has {len(names)} data names")
    if y is not None and len(y) != len(found):
        raise DataError(f"X holds {len(found)} examples, and y {len(y)}")
    return found if y is None else [{**example, target: labels} for example, labels in zip(found, y, strict=True)]
