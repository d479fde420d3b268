"""A compiled model with its weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fgc import weights as by_label
from fgc.base.arrays import Reals
from fgc.base.errors import DataError, OptionError
from fgc.base.extras import Deferred
from fgc.base.files import PathLike
from fgc.compiler.schema import Label
from fgc.results import display, markup
from fgc.runtime.core.options import Options, whole
from fgc.runtime.core.reading import keywords, split
from fgc.runtime.learning.options import FitOptions
from fgc.state import ModelState, axis_named

if TYPE_CHECKING:
    import networkx as nx
    from matplotlib.figure import Figure

    from fgc import integrated, prediction
    from fgc.components import Components
    from fgc.draws import WeightDraws
    from fgc.evaluation import Evaluation
    from fgc.plots.canvas import Panel
    from fgc.posterior import Posterior
    from fgc.prediction import Examples
    from fgc.residuals import Residuals
    from fgc.results import Assignment, Marginals, Table
    from fgc.simulation import Simulation
    from fgc.summary import Summary
else:  # an `import` in a method costs as much as a few tokens of a sentence do
    integrated, prediction = Deferred("fgc.integrated"), Deferred("fgc.prediction")


class Model(ModelState):
    """Made by `fgc.compile` or `fgc.load`. It never changes: `fit` and `with_weights` return another."""

    def __repr__(self) -> str:
        return display.summary(self._program)

    def _repr_html_(self) -> str:
        parts = [repr(self), self._parameters.values and display.weights(self), self.training]
        return markup.preformatted("\n".join(str(part) for part in parts if part))

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        from fgc import storage

        return storage.reduced(self)

    def save(self, path: PathLike) -> None:
        """Writes the model as one .fgm file, which `fgc.load` reads.

        After any failure, a file that was there is still whole.
        """
        from fgc import storage

        storage.save(self, path)

    def fit(self, examples: Any, /, **options: Any) -> Model:
        """A new model, with the weights that minimise `mean loss + l2/2 * sum(w**2) + l1 * sum(abs(w))`.

        The search starts from the present weights. `examples` is a path, a data frame, a mapping, or a list of those.
        The manual has the options.
        """
        from fgc import fitting

        examples, options = self._weighted(examples, options)
        return fitting.fit(self, examples, FitOptions.of(**options))

    def sample_weights(self, examples: Any, /, **options: Any) -> WeightDraws[Model]:
        """Draws from the posterior of the weights, by NUTS. It needs priors, and an exact likelihood.

        It takes `draws`, `warmup`, `chains`, `target_accept` and `seed`. The manual has the other options.
        """
        from fgc import draws
        from fgc.runtime.learning.posterior.options import DrawOptions

        examples, options = self._weighted(examples, options)
        return draws.sample_weights(self, examples, DrawOptions.of(**options))

    def nll(self, examples: Any, /, *targets: str, **options: Any) -> float:
        """The mean of -log p(the targets' labels | the rest of an example). It is exact unless a `method` is named."""
        examples, options = self._weighted(examples, options)
        weights, options["method"] = options.pop("example_weights", None), options.get("method") or "exact"
        read, settings = self._read(examples, targets, False, options, weights)
        return read.nll(settings)

    def predict(self, examples: Any, /, *targets: str, keep: bool = False, **options: Any) -> list[Assignment]:
        """Each example's likeliest labels of the targets, by default all variables. They are hidden, unless `keep`."""
        read, settings = self._read(examples, targets, keep, options)
        return read.predict(settings)

    def predict_marginals(self, examples: Any, /, *targets: str, keep: bool = False, **options: Any) -> list[Marginals]:
        """The probability of each label of the targets, for each example. The arguments are those of `predict`."""
        read, settings = self._read(examples, targets, keep, options)
        return read.marginals(settings)

    def predict_top(
        self, examples: Any, count: int, /, *targets: str, keep: bool = False, **options: Any
    ) -> list[list[Assignment]]:
        """Each example's `count` best assignments; fewer, if fewer are allowed.

        The other arguments are those of `predict`.
        """
        read, settings = self._read(examples, targets, keep, options)
        return read.top(whole(1)("count", count), settings)

    def evaluate(self, examples: Any, /, *targets: str, **options: Any) -> Evaluation:
        """What `predict` gives, against the targets' labels: accuracy, NLL, precision and recall, and chunk F1."""
        examples, options = self._weighted(examples, options)
        weights = options.pop("example_weights", None)
        read, settings = self._read(examples, targets, False, options, weights)
        read.require_labels(discrete=True)
        return read.evaluate(settings)

    def summary(self, examples: Any, /, **options: Any) -> Summary:
        """The weights with standard errors and intervals, and the log likelihood, AIC and BIC of the examples."""
        from fgc.summary import summarise

        return summarise(self, *self._weighted(examples, options))

    def log_likelihoods(self, examples: Any, /, *targets: str, **options: Any) -> Reals:
        """For each example, log p(the targets' values | the rest of it); by default, of all its variables."""
        options["method"] = options.get("method") or "exact"
        read, settings = self._read(examples, targets, False, options)
        return read.log_likelihoods(settings)

    def simulate(self, examples: Any, /, **options: Any) -> Simulation:
        """The same examples with their variables drawn anew. Gaps and hidden variables stay so, unless `complete`."""
        from fgc.simulation import simulate

        return simulate(self, examples, options)

    def residuals(self, examples: Any, target: str | None = None, /, **options: Any) -> Residuals:
        """Quantile residuals of a variable: one step ahead along a sequence, and randomised for counts and labels."""
        from fgc.residuals import residuals

        return residuals(self, examples, target, options)

    def components(self, examples: Any, target: str | None = None, /, **options: Any) -> Components:
        """A number's distribution in each hidden state. It plots them over a histogram, and the decoded series."""
        from fgc.components import components

        return components(self, examples, target, options)

    def _weighted(self, examples: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The examples and the options, with a series of `example_weights` in the order of the examples."""
        if not hasattr(options.get("example_weights"), "iloc"):
            return examples, options
        from fgc.runtime.data.weighting import with_ordered_weights

        return with_ordered_weights(self._program.schema, examples, options)

    def _read(
        self, examples: Any, targets: tuple[str, ...], keep: bool, options: dict[str, Any], weights: Any = None
    ) -> tuple[Examples, Options]:
        reading, options = split(options) if options else ({}, options)
        settings = Options.of(**options)
        if settings.client is not None:
            from fgc.distributed import Spread

            if weights is not None:
                raise OptionError("on a cluster, only `fit` takes `example_weights`", hint="leave out `client`")
            return Spread(self, examples, targets, reading, keep, settings.client), settings
        return prediction.Examples(self, examples, targets, reading, keep=keep, weights=weights), settings

    def given(self, /, *sources: Any, **values: Any) -> Posterior:
        """The distribution given data and evidence: mappings, paths and keywords. Later ones replace earlier.

        A keyword that is no name of the model's may be an option of reading, such as `encoding` or `missing`.
        """
        values, reading = keywords(self._program.schema, values) if values else (values, {})
        return integrated.posterior_of(self, (*sources, values) if values else sources, reading)

    def table(self, variable: str) -> Table:
        """The conditional table of a single variable: its parents' axes, then its own."""
        return self.given().table(variable)

    def labels(self, name: str) -> list[Label]:
        """The labels of a variable, of data or of a domain, in the order of the last axis of its marginals."""
        axis = axis_named(self._program, name)
        if unknown := sorted(axis.sizes - self._parameters.sizes.keys()):
            raise DataError(
                f"the labels of `{name}` depend on the size `{unknown[0]}`", hint="ask `model.given(...).labels`"
            )
        return list(axis.labels_for(self._parameters.sizes, self._parameters.domains))

    @property
    def weights(self) -> Mapping[str, Reals]:
        """Read-only arrays. A weight's `text` axes are one first axis, which `keys` labels."""
        return by_label.View(self._program, self._parameters)

    def keys(self, weight: str) -> list[tuple[str, ...]]:
        """The texts of each row of a weight with `text` axes."""
        return by_label.keys(self._program, self._parameters, weight)

    def weight(self, name: str, /, *labels: Label) -> float:
        """One entry, by its labels in the declared order. That of an unseen key is 0."""
        return by_label.entry(self._program, self._parameters, name, labels)

    def ranked(self, name: str, count: int | None = None) -> list[tuple[tuple[Label, ...], float]]:
        """(labels, value) for the entries that are not 0, from the highest value down."""
        count = None if count is None else whole(0)("count", count)
        return by_label.ranked(self._program, self._parameters, name, count)

    def with_weights(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> Model:
        """A new model with those weights.

        Each is an array, a number for all entries, or a mapping from labels to the entries that change.
        """
        parameters = self._parameters
        for name, value in {**(values or {}), **more}.items():
            parameters = by_label.changed(self._program, parameters, name, value)
        return replace(self, _parameters=parameters, training=None)

    def code(self) -> str:
        """The numba kernels that fill the tables of its ground graphs. `Posterior.code` has that of a query."""
        return self._compiled.source

    def graph(self) -> nx.Graph[Any]:
        """The graph of templates: a node for each declaration and each factor line."""
        from fgc.compiler.analysis.templates import templates

        return templates(self._compiled)

    def plot(self, path: PathLike | None = None) -> Figure:
        """The training curve and the weights."""
        from fgc import plots

        return plots.plot([self._panels], path)

    def draw(self, path: PathLike | None = None) -> Figure | None:
        """The graph of templates, as a picture or a .dot file."""
        from fgc import plots

        return plots.draw(self.graph(), path)

    def _panels(self) -> list[Panel]:
        from fgc.results import panels

        return list(panels.weights(self))
