"""A model's factor graph in networkx: that of its templates, which needs no data, and that of one example.

Every node has a `kind`; a factor's is "factor", and its `bipartite` is 1.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import networkx as nx

from fgc.base.arrays import AnyIntegers, Integers, owners
from fgc.compiler.emit.compiled import Compiled
from fgc.compiler.grounding import instances
from fgc.compiler.grounding.ground import Ground


def templates(compiled: Compiled) -> nx.Graph[Any]:
    """A node for each variable, data and weight, under its name, and ("factor", k) for the factor lines."""
    program = compiled.program
    graph: nx.Graph[Any] = nx.Graph()
    for name, field in program.schema.fields.items():
        graph.add_node(
            name, kind="data" if field.role == "data" else "variable", bipartite=0, axes=[a.name for a in field.axes]
        )
    for name, weight in program.weights.items():
        graph.add_node(name, kind="weight", bipartite=0, axes=[axis.name if axis else "text" for axis in weight.axes])
    for number, factor in enumerate(program.factors):
        graph.add_node(("factor", number), kind="factor", bipartite=1, name=factor.title, text=factor.span.text)
        for node in (node for part in (*factor.steps, factor.body) for node in part.walk()):
            if node.op in ("state", "weight", "data", "bounds"):
                graph.add_edge(("factor", number), node.detail.name if node.op == "state" else node.detail)
    if network := program.network:
        _add(graph, [""] * (len(network.start) - 1), owners(network.start), network.scope, network.names)
    return graph


def ground_graph(ground: Ground, names: Sequence[str], states: Integers) -> nx.Graph[Any]:
    """A node for each variable of one example, such as "y[3]", and ("factor", k) for each instance of each term."""
    graph: nx.Graph[Any] = nx.Graph()
    for name, card, state in zip(names, ground.layout.card.tolist(), states.tolist(), strict=False):
        graph.add_node(name, kind="variable", bipartite=0, states=card, observed=state >= 0)
    compiled = ground.compiled
    for term, steps in [*((r.term, r.outer) for r in compiled.recipes), *((t, t.steps) for t in compiled.global_terms)]:
        count, instance, variable = instances.reads(ground, term, steps)
        _add(graph, [term.factor.title] * count, instance, variable, names)
    if network := compiled.program.network:
        _add(graph, [""] * (len(network.start) - 1), owners(network.start), network.scope, names)
    return graph


def _add(
    graph: nx.Graph[Any], titles: list[str], factor: AnyIntegers, variable: Integers, names: Sequence[str]
) -> None:
    first = graph.graph.setdefault("factors", 0)
    graph.graph["factors"] += len(titles)
    graph.add_nodes_from(
        (("factor", f), {"kind": "factor", "bipartite": 1, "name": t}) for f, t in enumerate(titles, first)
    )
    graph.add_edges_from(
        (("factor", first + f), names[v]) for f, v in zip(factor.tolist(), variable.tolist(), strict=True)
    )
