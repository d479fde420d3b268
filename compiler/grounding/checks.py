"""What the checker had to leave until there was data, and the shapes that the data give the weights."""

from __future__ import annotations

import math
import warnings

import numpy as np

from fgc.base import limits
from fgc.base.errors import DataError, LimitError, ModelError, ModelWarning, caller_level, listing, nearest, render
from fgc.compiler.emit.compiled import Compiled
from fgc.compiler.grounding.evaluate import Evaluator
from fgc.compiler.grounding.inputs import Inputs
from fgc.compiler.ir.program import Program
from fgc.compiler.schema import Domains, spelling
from fgc.compiler.tags import escape_the_rules


def check_labels(compiled: Compiled, domains: Domains) -> None:
    """Refuses a label of the text that its open domain lacks, and warns of a rule for tags that has no effect."""
    for domain, label, span in compiled.program.open_labels:
        known = list(map(spelling, domains.get(domain, ())))
        if label not in known:
            raise ModelError(
                f"`{label}` is not among the labels of `{domain}` in the data", span, nearest(label, known)
            )
    rules = (factor for factor in compiled.factors if factor.on_tags)
    ruled = {
        (s.detail.type, f.span) for f in rules if len({s.detail for s in f.body.states}) == 1 for s in f.body.states
    }
    for axis, span in ruled:
        if not axis.sizes and escape_the_rules(labels := axis.labels_for({}, domains)):
            hint = "it takes tags such as B-PER, B_PER or B; the option `label_names` gives names to integers"
            message = render(f"this rule has no effect on the labels {listing(labels)}", span, hint)
            warnings.warn(message, ModelWarning, caller_level())


def check_terms(compiled: Compiled, inputs: Inputs) -> None:
    """Refuses a sum whose terms would keep different instances."""
    for factor in (factor for factor in compiled.factors if factor.alike):
        evaluator = Evaluator(inputs, factor.span)
        if len({evaluator.through(evaluator.examples(), steps).count for steps in (*factor.alike, factor.steps)}) > 1:
            raise factor.unlike_terms()


def weight_shape(program: Program, name: str, inputs: Inputs) -> tuple[int, ...]:
    """The shape in which a weight is stored."""
    weight = program.weights[name]
    if program.network:
        return np.shape(weight.first_value(()))
    for size in frozenset().union(*(axis.sizes for axis in weight.label_axes)):
        if np.ndim(inputs.sizes[size]):
            raise DataError(f"`{size}` shapes the weight `{name}`, so it cannot differ between examples")
    shape = weight.shape(inputs.sizes, inputs.batch.domains, len(inputs.keys.get(name, ())))
    if (entries := math.prod(map(float, shape))) > limits.WEIGHT_ENTRIES:
        message = f"`{name}` would have {entries:.3g} entries, and the limit is {limits.WEIGHT_ENTRIES:,}"
        raise LimitError(message, weight.span)
    return shape
