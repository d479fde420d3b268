"""What networkx finds in the graph of a model's templates, and in that of one step.

The graphs are given by numbers, so models of one shape ask the same questions. The answers are kept in the cache, since
importing networkx takes a fifth of a short run.
"""

from __future__ import annotations

from itertools import combinations
from typing import Any, NamedTuple

from fgc.base.cache import remembered

Subscript = tuple[int, int]  # the number of an expression, and a constant that is added to it
Cliques = tuple[tuple[int, ...], ...]


class Read(NamedTuple):
    """An edge of the graph of templates: a term reads an entry of a hidden variable."""

    term: int
    variable: int
    subscripts: tuple[Subscript, ...]


@remembered
def rows_axis(reads: tuple[Read, ...], axes: int, candidates: tuple[int, ...]) -> int | None:
    """The first candidate such that terms cross no other axis, and that one only by fixed offsets.

    A variable that has a subscript too few lacks the candidate's.
    """
    import networkx as nx

    templates: nx.MultiGraph[Any] = nx.MultiGraph()
    templates.add_edges_from((("term", r.term), ("variable", r.variable), {"along": r.subscripts}) for r in reads)

    def fits(term: Any, rows: int) -> bool:
        edges: Any = templates.edges(term, data="along")
        entries = [along if len(along) == axes else (*along[:rows], None, *along[rows:]) for _, _, along in edges]
        return all(
            a is None or b is None or a == b or (axis == rows and a[0] == b[0])
            for pair in combinations(entries, 2)
            for axis, (a, b) in enumerate(zip(*pair, strict=True))
        )

    terms = [node for node in templates if node[0] == "term"]
    return next((rows for rows in candidates if all(fits(term, rows) for term in terms)), None)


def _joined(count: int, cliques: Cliques) -> Any:
    import networkx as nx

    graph: nx.Graph[int] = nx.empty_graph(count)
    graph.add_edges_from(pair for clique in cliques for pair in combinations(clique, 2))
    return graph


@remembered
def treewidth(count: int, cliques: Cliques) -> int:
    """An upper bound on the treewidth, by the min-fill heuristic."""
    import networkx as nx

    return max(int(nx.approximation.treewidth_min_fill_in(_joined(count, cliques))[0]), 0)


@remembered
def components(count: int, cliques: Cliques) -> list[list[int]]:
    """The connected components, in the order of their first nodes."""
    import networkx as nx

    return sorted(map(sorted, nx.connected_components(_joined(count, cliques))))
