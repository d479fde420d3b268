"""Exact inference on a graph that is narrow along one axis, by forward-backward over its frontier.

A long chain is first tried in overlapping windows, each begun from even odds. A chain that forgets its past within the
margins has the same messages on both sides of every seam, and then the windows' answers are the chain's. That is
checked each time; if it fails, wider margins are tried, and last the whole chain. Chains whose scaled products would
underflow are handed to the general engine, which can work in logarithms.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np

from fgc.base import rng
from fgc.base.arrays import Array, runs
from fgc.base.jit import kernel
from fgc.base.simd import aligned
from fgc.base.team import Team
from fgc.compiler.analysis.elimination import Analysis, eliminate
from fgc.compiler.analysis.linear_chains import Chains, Tiles
from fgc.runtime.exact import forward_backward, potentials
from fgc.runtime.exact.elimination import VariableElimination
from fgc.runtime.exact.forward_backward import TransitionTables, Wanted, WindowCells
from fgc.runtime.exact.potentials import Labels, TableViews
from fgc.runtime.exact.shuffle import WIDTH
from fgc.runtime.exact.transfer import StepPatterns

_PIECE_SECONDS, _MOST_PIECES = 5e-4, 32
_VARYING_SECONDS = 5e-3  # of a piece that makes tables: a longer one shares more of them, but needs more room
_SEAM = 1e-12  # by which the logarithms of messages may differ across a seam
_REPAIRS = 4  # rounds in which paths are made to meet at the seams
_NONE, _NOWHERE = np.zeros(0), np.zeros(0, np.int64)
_NO_PATHS, _NO_SEAMS, _NO_ENDS = np.zeros((0, 0), np.int32), np.zeros((0, 2, 2, 0)), np.zeros((0, 2), np.int64)
_NO_STREAMS = np.zeros(0, np.uint64)


class _Piece(NamedTuple):
    """Some tiles, which one thread solves with varying tables of their own."""

    span: tuple[int, int]
    history: int  # the most entries of a tile's
    steps: int  # likewise
    where: Array
    tables: list[tuple[int, TableViews, slice]]  # (a kind, the views of its tables, their place)


class _Layout(NamedTuple):
    tiles: Tiles
    cells: WindowCells
    example: Array  # [windows]
    seams: Array  # [2, seams]: the windows before and after each
    pieces: list[_Piece]
    seconds: float


class _Job(NamedTuple):
    theta: Array
    team: Team
    maximum: bool = False
    mu: Array = _NONE
    weights: Array = _NONE  # [examples]
    tables: bool = False
    paths: Array = _NO_PATHS
    seed: int | None = None


class LinearChains:
    def __init__(self, analysis: Analysis, chains: Chains) -> None:
        self.analysis, self.chains, self.graph, self.labels = analysis, chains, analysis.graph, Labels(chains)
        self.patterns = patterns = [kind.pattern() for kind in chains.kinds]
        kinds, columns, self.shared = [], [[np.zeros(1)], [_NONE], [_NONE], [_NONE]], []
        groups = vectors = states = 0
        for number, pattern in enumerate(patterns):
            sizes = (pattern.sources, pattern.states, pattern.labels, len(pattern.varying) > 0)
            kinds.append((*sizes, groups, groups + len(pattern.bounds) - 1, states))
            parts = (vectors + pattern.bounds[1:], pattern.source, pattern.target, groups * WIDTH + pattern.slot)
            for column, part in zip(columns, parts, strict=True):
                column.append(part)
            views = self._views(number, chains.sweep.exemplars[number : number + 1], varying=False)
            self.shared.append((views, slice(vectors * WIDTH, (vectors := vectors + len(pattern.source)) * WIDTH)))
            groups, states = groups + len(pattern.bounds) - 1, states + pattern.states
        joined = (np.concatenate(column, dtype=np.uint32, casting="unsafe") for column in columns)
        self.moves = StepPatterns(chains.sweep.steps.kind, np.array(kinds, np.int64).reshape(-1, 7), *joined)
        self.entries = vectors * WIDTH  # of the shared tables
        self.widest = max((max(pattern.sources, pattern.states) for pattern in patterns), default=0)
        self.bytes, self.path_seconds = analysis.bytes, 2e-9 * (chains.entries**0.5 + 4)
        self._layouts: dict[int, _Layout | None] = {}

    def log_z(self, theta: Array, team: Team) -> Array:
        log_z, rest = self._solve(_Job(theta, team))
        return log_z + rest[0].log_z(theta, team) if rest else log_z

    def gradient(self, theta: Array, mu: Array, weights: Array, team: Team, tables: bool) -> Array:
        def add(weights: Array) -> Array:
            log_z, rest = self._solve(_Job(theta, team, mu=mu, weights=weights, tables=tables))
            return log_z + rest[0].gradient(theta, mu, weights, team, tables) if rest else log_z

        log_z = add(weights)
        if log_z.min(initial=0.0) == -np.inf:
            if len(self.analysis.costs) > 1:
                add(np.where(log_z > -np.inf, 0.0, -weights))  # an impossible example's other chains must add nothing
            weights = np.where(log_z > -np.inf, weights, 0.0)
        self.labels.credit_constants(mu, weights, tables=tables)
        return log_z

    def max_marginals(self, theta: Array, team: Team) -> tuple[Array, Array]:
        losses = np.zeros(len(theta))
        return losses, self._solve(_Job(theta, team, True, losses, np.ones(self.graph.examples)))[0]

    def map(self, theta: Array, team: Team) -> tuple[Array, Array]:
        paths = np.zeros((1, len(self.moves.kind)), np.int32)
        scores = self._solve(_Job(theta, team, maximum=True, paths=paths))[0]
        return self.labels.states(paths)[0], scores

    def sample(self, theta: Array, count: int, seed: int, team: Team) -> tuple[Array, Array]:
        paths = np.zeros((count, len(self.moves.kind)), np.int32)
        log_z, rest = self._solve(_Job(theta, team, paths=paths, seed=seed))
        states = self.labels.states(paths)
        if rest:
            states[:, rest[1]], more = rest[0].sample(theta, count, seed, team)
            log_z += more
        return states, log_z

    def _views(self, kind: int, steps: Array, *, varying: bool) -> TableViews:
        factors, pattern = self.chains.factors(kind, steps, varying=varying), self.patterns[kind]
        return TableViews(
            self.graph.base[factors], self.graph.scale[factors], pattern.varying if varying else pattern.shared
        )

    def _layout(self, attempt: int) -> _Layout | None:
        """With chains cut as `Chains.cut` does; for -1, whole."""
        if attempt not in self._layouts:
            tiles = self.chains.whole if attempt < 0 else self.chains.cut(attempt)
            self._layouts[attempt] = tiles and self._laid_out(tiles)
        return self._layouts[attempt]

    def _laid_out(self, tiles: Tiles) -> _Layout:
        chains, labels, head = self.chains, self.labels, tiles.head
        first, steps = labels.place(head), chains.sweep.steps
        ends = labels.end(head + tiles.length - 1), labels.place(head + tiles.begin), labels.end(head + tiles.end - 1)
        cells, seams = WindowCells(first, *(end - first for end in ends)), np.zeros((2, 0), np.int64)
        if tiles is not chains.whole:
            order = np.argsort(head + tiles.begin)
            seams = np.stack([order[:-1], order[1:]]).compress(tiles.begin[order[1:]] > 0, axis=1)
        seconds, _, history, _, _ = chains.whole_totals if tiles is chains.whole else chains.totals(tiles)
        elapsed, lengths, pieces = np.cumsum(seconds) - seconds, tiles.length[tiles.bounds[:-1]], []
        total = float(seconds.sum())
        each = _VARYING_SECONDS if chains.varies else max(_PIECE_SECONDS, total / _MOST_PIECES)
        cuts = np.searchsorted(elapsed, np.arange(0, total, each))
        for span in itertools.pairwise(sorted({*cuts.tolist(), len(seconds)})):
            sizes = int(history[slice(*span)].max()), int(lengths[slice(*span)].max())
            pieces.append(_Piece(span, *sizes, *(self._tables(tiles, span) if chains.varies else (_NOWHERE, []))))
        return _Layout(tiles, cells, self.graph.example[steps.order[steps.place[head]]], seams, pieces, total)

    def _tables(self, tiles: Tiles, span: tuple[int, int]) -> tuple[Array, list[tuple[int, TableViews, slice]]]:
        """The `where` and `tables` of a piece. A lane that is idle is given its tile's first."""
        low, high = tiles.bounds[span[0] : span[1]], tiles.bounds[span[0] + 1 : span[1] + 1]
        window = np.minimum(low[:, None] + np.arange(WIDTH), high[:, None] - 1).repeat(tiles.length[low], axis=0)
        t = runs(np.zeros_like(low), tiles.length[low])[:, None]
        exemplars, table = self.chains.tables
        steps = tiles.head[np.where(t < tiles.length[window], window, window[:, :1])] + t
        needed, which = np.unique(table[steps].ravel(), return_inverse=True)
        kinds, where, tables, size = self.moves.kind[exemplars[needed]], np.zeros(len(needed), np.int64), [], 0
        for kind in np.unique(kinds[needed >= 0]).tolist():
            chosen, shared = np.flatnonzero((kinds == kind) & (needed >= 0)), self.shared[kind][1]
            starts = size + (WIDTH + shared.stop - shared.start) * np.arange(len(chosen) + 1)
            where[chosen] = starts[:-1] + WIDTH - shared.start
            views = self._views(kind, exemplars[needed[chosen]], varying=True)
            tables.append((kind, views, slice(size, size := int(starts[-1]))))
        return where[which], tables

    def _solve(self, job: _Job) -> tuple[Array, tuple[VariableElimination, Array] | None]:
        """The examples' totals; and if some chains are left out of them, an engine for those and their variables."""
        labels, attempt = self.labels, 0 if job.seed is None else -1
        shared, shifts, faint = aligned(self.entries), np.empty(len(self.shared)), False
        for kind, (views, place) in enumerate(self.shared):
            shifts[kind], rounded = potentials.shared_table(views, job.theta, shared[place], job.maximum)
            faint |= rounded
        tables, scores = TransitionTables(job.maximum, faint, shared, shifts, _NONE, _NOWHERE), labels.scores(job.theta)
        beliefs = labels.room(job.mu) if len(job.mu) else _NONE
        while True:
            layout = self._layout(attempt) or self._layout(-1)
            assert layout is not None
            if (totals := _Run(self, layout, job, tables, scores, beliefs).totals()) is not None:
                break
            attempt += 1
        if len(job.mu):
            labels.credit(beliefs, job.mu, maximum=job.maximum, tables=job.tables)

        result = np.bincount(layout.example, totals, self.graph.examples).astype(np.float64, copy=False)
        if not math.isnan(np.add.reduce(result)):
            return labels.add_constants(job.theta, result), None
        lost = np.isnan(totals)
        result = labels.add_constants(job.theta, np.bincount(layout.example, np.where(lost, 0, totals), len(result)))
        variables = np.isin(self.analysis.component, layout.tiles.component[lost])
        rest = eliminate(self.graph.restricted(variables), job.theta, memory=self.analysis.memory)
        return result, (VariableElimination(rest), variables)


class _Run:
    """One job on one layout."""

    def __init__(
        self, engine: LinearChains, layout: _Layout, job: _Job, tables: TransitionTables, scores: Array, mu: Array
    ):
        self.engine, self.layout, self.job, self.tables, self.scores = engine, layout, job, tables, scores
        windows, cut = len(layout.example), layout.seams.size > 0
        self.wanted = Wanted(
            np.empty(windows),
            job.weights[layout.example] if len(mu) else _NONE,
            mu,
            _NONE,
            _NONE,
            np.zeros((windows, 2, 2, engine.widest)) if cut else _NO_SEAMS,
            job.paths,
            np.full((windows, 2), -1) if cut and len(job.paths) else _NO_ENDS,
            _NO_STREAMS if job.seed is None else rng.streams(job.seed, len(layout.tiles.bounds)),
        )

    def totals(self) -> Array | None:
        """Each window's log Z or best score; or None if windows disagree at a seam, with mu left as it was."""
        pieces, wanted = self.layout.pieces, self.wanted
        if not self.layout.seams.size:
            self._each(pieces)
            return wanted.totals
        done = 0
        for some in filter(None, (pieces[:1], pieces[1:])):  # a failure mostly shows in the first
            self._each(some)
            windows, done = self.layout.tiles.bounds[some[-1].span[1]], done + len(some)
            if not _agree(self.layout.seams, windows, wanted.seams, wanted.totals, self.job.maximum):
                break
        else:
            if not len(wanted.ends) or self._joined():
                return wanted.totals
        if self.job.maximum:
            wanted.mu.fill(0.0)
        elif len(wanted.mu):
            np.negative(wanted.weights, out=wanted.weights)
            self._each(pieces[:done])
        return None

    def _joined(self) -> bool:
        """Makes the windows' best paths meet. Among equally good ones, neighbours may have chosen differently."""
        (before, after), tiles, ends = self.layout.seams, self.layout.tiles, self.wanted.ends
        for _ in range(_REPAIRS):
            apart = self.wanted.paths[0, tiles.head[before] + tiles.end[before] - 1] != ends[after, 1]
            if not apart.any():
                return True
            ends[before[apart], 0] = ends[after[apart], 1]
            again = np.searchsorted(tiles.bounds, before[apart], "right") - 1
            self._each([p for p in self.layout.pieces if ((again >= p.span[0]) & (again < p.span[1])).any()])
        return False

    def _each(self, pieces: list[_Piece]) -> None:
        """Solves the pieces, and adds their tables' beliefs to mu in order."""
        engine, job = self.engine, self.job
        seconds = self.layout.seconds + engine.path_seconds * job.paths.size
        # Pieces are solved in waves if the tables or counts of all of them would take much room.
        large = job.tables and (engine.chains.varies or engine.entries > 2**16)
        fits = engine.bytes * job.team.threads <= engine.analysis.memory
        wave = 1 if not fits else job.team.threads if large else max(len(pieces), 1)
        counts, beliefs = (np.zeros(engine.entries), np.zeros(engine.entries)) if job.tables else (_NONE, _NONE)
        for low in range(0, len(pieces), wave):
            some = pieces[low : low + wave]
            found = job.team.map(self._piece, some, seconds)
            for piece, (varying, wanted) in zip(some, found, strict=True) if job.tables else ():
                counts += wanted.shared
                for kind, views, place in piece.tables:
                    own, counted = (x[place].reshape(len(views.base), -1) for x in (varying, wanted.varying))
                    potentials.credit_varying(views, own, counted, beliefs[engine.shared[kind][1]], job.mu)
        if job.tables:
            beliefs += counts * self.tables.shared
            for views, place in engine.shared:
                potentials.credit_shared(views, beliefs[place], job.mu)

    def _piece(self, piece: _Piece) -> tuple[Array, Wanted]:
        engine, job, tables, wanted, layout = self.engine, self.job, self.tables, self.wanted, self.layout
        varying, faint = aligned(piece.tables[-1][2].stop, make=np.empty) if piece.tables else _NONE, tables.faint
        for kind, views, place in piece.tables:
            shared, own = tables.shared[engine.shared[kind][1]], varying[place].reshape(len(views.base), -1)
            faint |= potentials.varying_tables(views, job.theta, shared, own, job.maximum)
        if piece.tables:
            tables = tables._replace(faint=faint, varying=varying, where=piece.where)
        if job.tables:
            wanted = wanted._replace(shared=aligned(engine.entries), varying=aligned(len(varying)))
        room = forward_backward.workspace(
            piece.history, piece.steps, engine.widest, job.tables or len(wanted.seams) > 0
        )
        forward_backward.solve(
            layout.tiles, piece.span, layout.cells, engine.moves, tables, self.scores, room, wanted, job.team.stop
        )
        return (varying, wanted) if job.tables else (_NONE, wanted)


@kernel
def _agree(pairs: Array, windows: int, seams: Array, totals: Array, maximum: bool) -> bool:
    """Whether the seams among the first so many windows have equal messages, and finite totals, on both sides."""
    good = True
    for seam in range(pairs.shape[1]):
        before, after = pairs[0, seam], pairs[1, seam]
        if max(before, after) < windows:
            good &= abs(totals[before] + totals[after]) < np.inf
            for way in range(2):
                for state in range(seams.shape[3]):
                    ours, theirs = seams[before, 1, way, state], seams[after, 0, way, state]
                    slack = _SEAM * (1 + abs(theirs) if maximum else ours)
                    good &= ours == theirs or abs(ours - theirs) <= slack < np.inf
    return good
