"""A graph's contraction tree, written out as a list of products: an arithmetic circuit (Darwiche, 2003).

It holds for any evidence, so it is planned once for all the examples that share the graph. Every entry of every table
has a slot, and a step fills the next few: `slot[k] = sum over its terms of slot[a] * slot[b]`. The slots are, in order:

    the unit   1
    shared     factors over hidden variables alone, which are the same in every example
    masked     the own scores of hidden variables, times an example's evidence
    gathered   tables over variables that every example observes: the part that an example's labels select
    made       the results of steps. The last is Z

The leaves' whole tables lie end to end in `scores`, in the same order, with the observed variables fastest. So up to
the gathered ones, a slot and its score have one number.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fgc.base.arrays import AnyIntegers, Flags, Integers, Reals, Unsigned32, offsets, owners, runs
from fgc.compiler.analysis.components import components
from fgc.compiler.analysis.tree_optimizer import annealed
from fgc.compiler.analysis.trees import bucket_tree, post_order
from fgc.compiler.analysis.treewidth import SECONDS_PER_ORDERED_ENTRY, Effort, best_order
from fgc.compiler.graph import Graph, layout

MOST_PRODUCTS = 2**21
_HOPELESS = 16  # times as many, which annealing is unlikely to save
# A better plan is sought for a tenth of the time that planning each example would take, since that may yet be chosen.
_SEARCH_SECONDS_PER_NODE, _MOST_SEARCH_SECONDS, _ORDER_SHARE = 1e-7, 0.12, 0.04
_SHARED, _MASKED, _GATHERED = range(3)


class Tape(NamedTuple):
    """What the kernels read."""

    steps: Integers  # [steps, 2]: the number of entries that each makes, and of terms in an entry
    operands: Unsigned32  # [products, 2]: slots
    masks: Integers  # [hidden variables, 2]: the variable, its number of states
    gathers: Integers  # [gathered tables, 4]: its first score, its slots, the scores for each, its `selectors`' end
    selectors: Integers  # [..., 2]: an observed variable, its stride among the scores
    masked: int  # the first slot of that kind
    gathered: int
    made: int
    slots: int


class Contraction:
    """The plan for a graph in which every example knows the state of each variable that `observed` marks.

    `blank` marks variables whose own scores are left out.
    `products`, `entries` and `steps` count the work of one pass; `products` is inf if no order comes near the limit.
    """

    def __init__(self, graph: Graph, observed: Flags, blank: Flags, examples: int) -> None:
        self._graph, self._observed, self._blank, count = graph, observed, blank, graph.variables
        start = np.concatenate([np.arange(count), graph.start + count])  # the leaves: own scores, then factors
        var, owner = np.concatenate([np.arange(count), graph.var]), owners(start)
        selected = np.bincount(owner, observed[var]) > 0
        kind = np.where(selected, _GATHERED, np.where(np.arange(len(selected)) < count, _MASKED, _SHARED))
        kept = np.append(~blank, np.ones(graph.factors, bool))
        leaves, axes = np.argsort(kind, kind="stable"), np.lexsort((observed[var], owner, kind[owner]))
        self._leaves, self._axes = leaves[kept[leaves]], axes[kept[owner[axes]]]
        self._kind, self._var = kind[self._leaves], var[self._axes]
        self._start = offsets(np.diff(start)[self._leaves])
        self._stride, size = layout(graph.card, self._start, self._var)
        self.bounds = offsets(np.append(1, size))  # of the unit's and each leaf's scores
        self._slot_stride, slots = layout(np.where(observed, 1, graph.card), self._start, self._var)
        self._slot = offsets(np.append(1, slots))[1:]

        hidden, self._arity = self._over_hidden_variables()
        self.gathered_entries = int(np.diff(self._slot)[self._kind == _GATHERED].sum())
        self.steps = 1 + int(np.count_nonzero(self._arity == 0))
        self.products, self.entries, self.width = float(self.steps), float(self._slot[-1] + self.steps), 0
        if hidden.variables:
            self._plan(hidden, min(_SEARCH_SECONDS_PER_NODE * examples * (count + graph.factors), _MOST_SEARCH_SECONDS))

    def _over_hidden_variables(self) -> tuple[Graph, Integers]:
        """(the graph of those variables, whose tables are views of the slots; how many of them each leaf is over)."""
        hidden, owner = ~self._observed, owners(self._start)
        arity, own = np.bincount(owner, hidden[self._var], len(self._kind)).astype(np.int64), self._kind == _MASKED
        factors = (arity > 0) & ~own
        axes, slot = factors[owner] & hidden[self._var], self._slot[:-1]
        var = (np.cumsum(hidden, dtype=np.int32) - 1)[self._var[axes]]
        views = offsets(arity[factors]), var, self._slot_stride[axes], slot[factors], np.ones(np.count_nonzero(factors))
        card, first = self._graph.card[hidden], np.zeros(np.count_nonzero(hidden), np.int64)
        first[~self._blank[hidden]] = slot[own]
        return Graph(card, first, *views, np.zeros(len(card), np.int32)), arity

    def _plan(self, hidden: Graph, seconds: float) -> None:
        component, reach = components(hidden), MOST_PRODUCTS * SECONDS_PER_ORDERED_ENTRY
        order = best_order(hidden, component, None, Effort(_ORDER_SHARE * seconds / reach, reach))
        if order.entries.sum() > _HOPELESS * MOST_PRODUCTS:
            self.products = self.entries = np.inf
            return
        tree, self._views, self._roots = bucket_tree(hidden, order.variables, component)
        self._tree = annealed(tree, *post_order(tree, self._roots), Effort(seconds / reach, reach))
        self._skip_blanks(post_order(self._tree, self._roots)[0])
        self.width, self.steps = 1 + int(order.width.max()), self.steps + len(self._order) + len(self._roots)
        self.products += self._tree.work[self._order].sum() + len(self._roots)
        self.entries += self._tree.size[self._order].sum() + len(self._roots)

    def _skip_blanks(self, order: Integers) -> None:
        """Own scores that are left out read the unit. A step that only multiplies by them is its other operand."""
        tree, blank = self._tree, np.flatnonzero(self._blank[~self._observed])
        self._views.stride[blank] = 0
        stands_for, lengths = np.arange(len(tree.size)), np.diff(tree.start)
        for one, other in (tree.operands[order].T, tree.operands[order].T[::-1]):
            idle = np.isin(one, blank) & (tree.work[order] == tree.size[order]) & (tree.size[other] == tree.size[order])
            idle &= (lengths[other] == lengths[order]) & (lengths[order] > 0)
            stands_for[order[idle]] = other[idle]
        while (stands_for != stands_for[stands_for]).any():
            stands_for = stands_for[stands_for]
        self._order = order[stands_for[order] == order]
        tree.operands[self._order] = stands_for[tree.operands[self._order]]

    def reads(self) -> tuple[Integers, Reals]:
        """(address, scale): score k + 1 is `scale[k] * theta[address[k]]`. Score 0 is the unit's."""
        graph, ones = self._graph, np.ones(self._graph.variables, np.int64)
        base, stride = np.append(graph.first, graph.base)[self._leaves], np.append(ones, graph.stride)[self._axes]
        address = _addresses(self._start, graph.card[self._var], base[:, None], stride[:, None])[:, 0]
        return address, np.append(np.ones(graph.variables), graph.scale)[self._leaves].repeat(np.diff(self.bounds[1:]))

    def tape(self) -> Tape:
        """Z is the product of the components' sums and of the tables that the labels leave one entry."""
        made, hidden = int(self._slot[-1]), np.flatnonzero(~(self._observed | self._blank))
        steps, operands, roots = np.zeros((0, 2), np.int64), np.zeros((0, 2), np.int64), np.zeros(0, np.int64)
        if not self._observed.all():
            steps, operands, roots = self._written_out(made)
        scalars, end = np.r_[0, self._slot[:-1][self._arity == 0], roots], made + int(steps[:, 0].sum())
        so_far = np.append(0, end + np.arange(len(scalars) - 1))
        gathered, selects = self._kind == _GATHERED, self._observed[self._var]
        slots = np.diff(self._slot)
        gathers = self.bounds[1:-1], slots, np.diff(self.bounds[1:]) // slots, offsets(selects)[self._start[1:]]
        masked, first = self._slot[np.searchsorted(self._kind, [_MASKED, _GATHERED])].tolist()
        return Tape(
            np.concatenate([steps, np.ones((len(scalars), 2), np.int64)]),
            np.concatenate([operands, np.stack([so_far, scalars], axis=1)]).astype(np.uint32),
            np.stack([hidden, self._graph.card[hidden]], axis=1),
            np.stack(gathers, axis=1)[gathered],
            np.stack([self._var[selects], self._stride[selects]], axis=1),
            masked,
            first,
            made,
            end + len(scalars),
        )

    def _written_out(self, made: int) -> tuple[Integers, Integers, Integers]:
        """(the tree's steps and their operands, as in `Tape`; the slots of its roots). Results start at `made`."""
        tree, order, ranks = self._tree, self._order, len(self._tree.card)
        table, lengths = owners(tree.start), np.diff(tree.start)
        scope = tree.scope[np.lexsort((tree.scope, table))]  # a leaf's scope is sorted already
        stride, size = layout(tree.card, tree.start, scope)
        stride[: len(self._views.stride)] = self._views.stride
        slot = np.zeros(len(size), np.int64)
        slot[: len(self._views.base)], slot[order] = self._views.base, made + offsets(size[order])[:-1]

        def axes_of(tables: Integers) -> tuple[Integers, Integers]:
            """(the axes of one table for each step, a key for each that tells its step and its variable)."""
            axes = runs(tree.start[tables], lengths[tables])
            return axes, np.arange(len(order)).repeat(lengths[tables]) * ranks + scope[axes]

        sides = [axes_of(tables) for tables in tree.operands[order].T]
        keys = np.unique(np.concatenate([key for _, key in sides]))
        strides, summed = np.zeros((len(keys), 2), np.int64), np.ones(len(keys), bool)
        for side, (axes, key) in enumerate(sides):
            strides[np.searchsorted(keys, key), side] = stride[axes]
        summed[np.searchsorted(keys, axes_of(order)[1])] = False
        loops = np.lexsort((summed, keys // ranks))  # summed variables change fastest
        start, card = offsets(np.bincount(keys // ranks)), tree.card[keys[loops] % ranks]
        operands = _addresses(start, card, slot[tree.operands[order]], strides[loops])
        terms = tree.work[order].astype(np.int64) // size[order]
        return np.stack([size[order], terms], axis=1), operands, slot[self._roots]


def _addresses(start: Integers, card: AnyIntegers, base: Integers, stride: Integers) -> Integers:
    """[entries, columns]: `base + sum of stride * state`, for each joint state of each run of axes, in C order."""
    run, found = np.arange(len(base)), base
    for behind in range(int(np.diff(start).max(initial=0)), 0, -1):
        axis = start[run + 1] - behind
        count = np.where(axis >= start[run], card[axis.clip(0)], 1)
        run, state = run.repeat(count), runs(np.zeros(len(count), np.int64), count)
        found = found.repeat(count, axis=0) + state[:, None] * stride[axis.clip(0).repeat(count)]
    return found
