"""A plan as one short Python function, which puts its engines together and runs them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from fgc.compiler.plan import Goal, Method

_WRAPPERS = {
    "Relay": "queries.portfolios.map",
    "Race": "queries.portfolios.race",
    "Bracket": "queries.portfolios.log_z",
    "Checked": "queries.portfolios.checked",
    "ByComponent": "queries.portfolios.components",
    "Attempt": "queries.portfolios.attempt",
    "Presolved": "queries.presolve",
}
_FUNCTION = '''def {name}(theta, want, budget, problem, rows, exact, easy, reductions):
    """`theta` is what the `fill` kernels wrote. `pull` takes the beliefs `mu` of the result to a gradient."""
{body}
    return engine.solve(theta, want, budget)
'''


@lru_cache(maxsize=256)
def emit_query(name: str, goal: Goal, rows: Sequence[Method], *, chosen: bool, split: bool, presolved: bool) -> str:
    """`rows` are the plan's methods, which the planner has `chosen` or was told.

    `problem` is what any `reductions` leave, and `exact` is the exact engine on that, which the planner has costed.
    If the plan is `split`, that takes the variables that `easy` marks.
    """
    imports, lines, over = dict[str, str](), list[str](), "hard" if split else "problem"

    def make(number: int, problem: str) -> str:
        module, _, kind = rows[number].engine.partition(":")
        imports[kind] = module
        lines.append(f"{rows[number].name} = {kind}(rows[{number}], {problem}, want)")
        return rows[number].name

    def wrap(kind: str, arguments: str, why: str) -> None:
        imports[kind] = _WRAPPERS[kind]
        lines.append(f"engine = {kind}({arguments})  # {why}")

    if rows[0].kind == "exact":
        lines.append(f"engine = exact  # {rows[0].engine.partition(':')[2]}")
    else:
        lines += ["hard = problem.restricted(~easy)"] * split
        attempts = [number for number, row in enumerate(rows) if number and row.kind == "counter"]
        engines = [make(number, over) for number in range(len(rows)) if number not in attempts]
        listed, normalises = f"[{', '.join(engines)}]", goal in ("log_z", "entropy")
        if goal == "map":
            wrap("Relay", listed, "each starts from the best state so far")
        elif rows[0].kind == "sampler" and not normalises:
            wrap("Race", listed, "pilot runs choose among them")
        elif normalises and engines[1:]:
            wrap("Bracket", listed, "an estimate, between bounds")
        else:
            lines.append(f"engine = {engines[0]}")
        if chosen and rows[0].kind == "variational" and goal != "map":
            wrap("Checked", f"{over}, engine", "against a short run of Gibbs")
        if split:
            wrap("ByComponent", "easy, exact, engine", "the cheap components are exact")
        for number in attempts:
            wrap("Attempt", f"{make(number, 'problem')}, engine", "side by side, and the exact one wins if it ends")
    if presolved:
        wrap("Presolved", "reductions, engine", "puts back the variables that were taken out")
    header = "".join(f"from fgc.runtime.{module} import {kind}\n" for kind, module in imports.items())
    return header + "\n\n" * bool(header) + _FUNCTION.format(name=name, body="\n".join(f"    {x}" for x in lines))
