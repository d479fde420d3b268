"""A model's factor graph in networkx: that of its templates, which needs no data, and that of one example.

Every node has a `kind`; a factor's is "factor", and its `bipartite` is 1.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import networkx as nx

from fgc.base.arrays import Array, owners
from fgc.compiler import ir
from fgc.compiler.emit.compiled import Compiled
from fgc.compiler.grounding import instances
from fgc.compiler.grounding.ground import Ground
from fgc.compiler.ir.program import Factor


def templates(compiled: Compiled) -> nx.Graph[Any]:
    """A node for each variable, data and weight, under its name, and ("factor", k) for the factor lines.

    A line is `structural` if data choose its instances, their variables, or which of them share a table.
    """
    program = compiled.program
    graph: nx.Graph[Any] = nx.Graph()
    structural = {factor for factor, node in _structure(compiled) if ir.varies(node)}
    for name, field in program.schema.fields.items():
        graph.add_node(
            name, kind="data" if field.role == "data" else "variable", bipartite=0, axes=[a.name for a in field.axes]
        )
    for name, weight in program.weights.items():
        graph.add_node(name, kind="weight", bipartite=0, axes=[axis.name if axis else "text" for axis in weight.axes])
    for number, factor in enumerate(program.factors):
        graph.add_node(("factor", number), kind="factor", bipartite=1, name=factor.title, text=factor.span.text)
        graph.nodes["factor", number]["structural"] = factor in structural
        for node in (node for part in (*factor.steps, factor.body) for node in part.walk()):
            if node.op in ("state", "weight", "data", "bounds"):
                graph.add_edge(("factor", number), node.detail.name if node.op == "state" else node.detail)
    if network := program.network:
        _add(graph, [""] * (len(network.start) - 1), owners(network.start), network.scope, network.names)
    return graph


def fixed_by_sizes(graph: nx.Graph[Any]) -> bool:
    """Whether all examples of equal sizes have one ground graph, by the graph of templates."""
    return not any(nx.get_node_attributes(graph, "structural").values())


def _structure(compiled: Compiled) -> Iterator[tuple[Factor, ir.Node]]:
    """The expressions that grounding turns into the graph and the circuit. The others only reach `fill`."""
    for recipe in compiled.recipes:
        shared = [] if recipe.own else [node for n, node in enumerate(recipe.inputs) if n not in recipe.arrays]
        nodes = [*recipe.outer, *recipe.cells, *shared, *filter(None, [recipe.scale])]
        yield from ((recipe.term.factor, node) for node in nodes)
    for term in compiled.global_terms:
        yield from ((term.factor, node) for node in (*term.steps, *term.parts))


def ground_graph(ground: Ground, names: Sequence[str], states: Array) -> nx.Graph[Any]:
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


def _add(graph: nx.Graph[Any], titles: list[str], factor: Array, variable: Array, names: Sequence[str]) -> None:
    first = graph.graph.setdefault("factors", 0)
    graph.graph["factors"] += len(titles)
    graph.add_nodes_from(
        (("factor", f), {"kind": "factor", "bipartite": 1, "name": t}) for f, t in enumerate(titles, first)
    )
    graph.add_edges_from(
        (("factor", first + f), names[v]) for f, v in zip(factor.tolist(), variable.tolist(), strict=True)
    )
