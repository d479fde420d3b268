"""Factor graphs as pictures, and as DOT for Graphviz. Variables are round, factors square."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import networkx as nx

from fgc.base.errors import LimitError

if TYPE_CHECKING:
    from fgc.plots.canvas import Panel

_LOOKS = {  # (Graphviz's shape, matplotlib's box, the fill)
    "variable": ("ellipse", "round,pad=0.4,rounding_size=0.8", "#bee3f8"),
    "observed": ("ellipse", "round,pad=0.4,rounding_size=0.8", "#a0aec0"),
    "factor": ("box", "square", "#ffffff"),
    "data": ("note", "round", "#e2e8f0"),
    "weight": ("diamond", "round4", "#feebc8"),
}
_MOST_NODES = 600


def _described(graph: nx.Graph[Any]) -> dict[Any, tuple[str, tuple[str, str, str]]]:
    """Each node's text and look."""
    described = {}
    for node, facts in graph.nodes(data=True):
        text = (
            facts["name"]
            if facts["kind"] == "factor"
            else node + f"[{', '.join(facts.get('axes', ()))}]" * bool(facts.get("axes"))
        )
        described[node] = text, _LOOKS["observed" if facts.get("observed") else facts["kind"]]
    return described


def dot(graph: nx.Graph[Any]) -> str:
    number, lines = {node: k for k, node in enumerate(graph)}, []
    for node, (text, (shape, _, fill)) in _described(graph).items():
        quoted = text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;").replace("\n", " ")
        lines.append(f'  n{number[node]} [label="{quoted}", shape={shape}, style=filled, fillcolor="{fill}"];')
    lines += [f"  n{number[a]} -- n{number[b]};" for a, b in graph.edges]
    return "\n".join(["graph fgc {", *lines, "}", ""])


def panel(graph: nx.Graph[Any]) -> Panel:
    from fgc.plots.canvas import Panel

    if len(graph) > _MOST_NODES:
        raise LimitError(f"a picture of {len(graph):,} nodes could not be read", hint="save it as .dot, for Graphviz")
    # Separate parts are set a little further apart than any two nodes of one part.
    distances = dict(nx.shortest_path_length(graph))
    far = 1 + max((d for row in distances.values() for d in row.values()), default=0)
    places = nx.kamada_kawai_layout(graph, {a: {b: row.get(b, far) for b in graph} for a, row in distances.items()})

    def paint(axes: Any) -> None:
        nx.draw_networkx_edges(graph, places, ax=axes, edge_color="#718096")
        for node, (text, (shape, box, fill)) in _described(graph).items():
            if shape == "box" and (len(graph) > 30 or not text):
                axes.plot(*places[node], "s", color="#2d3748", markersize=4)
            else:
                frame = {"boxstyle": box, "facecolor": fill, "edgecolor": "#2d3748", "linewidth": 0.7}
                axes.text(
                    *places[node], text, ha="center", va="center", bbox=frame, fontsize=9 if len(graph) <= 30 else 6
                )
        axes.margins(0.08)
        axes.set_axis_off()

    return Panel("", 3.5 if len(graph) <= 12 else 6, paint)
