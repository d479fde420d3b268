"""`fgc predict` and `fgc evaluate` on files of any length: one block is read, decoded and let go at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from fgc.evaluation import Evaluation, summed
from fgc.runtime import data
from fgc.runtime.core.options import Options
from fgc.runtime.core.reading import split
from fgc.runtime.data.predictions import Predicted

if TYPE_CHECKING:
    from fgc.model import Model
    from fgc.prediction import Examples


class Decoding:
    """A pass over examples, which adds up their evaluation as it goes. If `whole`, they are read as one block."""

    def __init__(
        self, model: Model, sources: Any, targets: Sequence[str], keep: bool, options: Mapping[str, Any], whole: bool
    ) -> None:
        self._model, self._targets, self._keep, self._options = model, tuple(targets), keep, dict(options)
        self._schema, self._domains = model._program.schema, model._parameters.domains
        whole = whole or options.get("client") is not None
        self._stretches = [sources] if whole else data.stretches(self._schema, sources, **split(options)[0])
        self._evaluations = list[Evaluation]()
        self._labelled = False

    def blocks(self) -> Iterator[tuple[Any, Examples, Options]]:
        """(the sources of each block, its examples, the options of their queries)."""
        for number, (sources, following) in enumerate(pairwise(chain(self._stretches, [None]))):
            read, settings = self._model._read(sources, self._targets, self._keep, self._options)
            read.has_others = bool(number) or following is not None
            yield sources, read, settings
            self._labelled |= read.labelled
            if not self._keep and (read.labelled or (read.has_others and read.hidden.keys() & read.batch.columns)):
                self._evaluations.append(read.evaluate(settings))
                unseen = {
                    str(getattr(self._schema.fields[n].type, "open", n)): tuple(x) for n, x in read.batch.unseen.items()
                }
                self._domains = data.united([self._domains, unseen])

    def predictions(self) -> Iterator[tuple[Any, Predicted]]:
        """The sources of each block, with the likeliest labels of its examples."""
        return ((sources, _labels(read, settings)) for sources, read, settings in self.blocks())

    def evaluate(self) -> Evaluation:
        """The evaluation of all the examples, some of which must have labels."""
        [(_, last, _)] = deque(self.blocks(), maxlen=1)
        if not self._labelled:
            last.require_labels(discrete=True)
        return summed(self._schema, self._domains, self._evaluations)

    @property
    def evaluation(self) -> Evaluation | None:
        """The evaluation of the blocks so far; None if they give no target a label, or if the labels were kept."""
        return summed(self._schema, self._domains, self._evaluations) if self._labelled and not self._keep else None


def _labels(read: Examples, options: Options) -> Predicted:
    """A block's predicted labels, with no object for each example unless the labels lie on a cluster."""
    if options.client is not None:
        return data.by_target(read.schema, read.predict(options), read.hidden)
    found, decoded = {}, read.decode(options)
    for name in read.hidden:
        states = np.concatenate([answers.values[name] for answers in decoded])
        found[name] = data.by_cell(read.schema.fields[name], read.batch, states)
    return found
