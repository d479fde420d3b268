"""The choice of a method, from structure alone. Where several samplers could do, pilot runs choose among them later."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from fgc.base.arrays import Array
from fgc.base.errors import LimitError, OptionError, listing
from fgc.compiler.analysis.components import components
from fgc.compiler.problem import Problem
from fgc.runtime.planning import exactly
from fgc.runtime.planning.exactly import Posing, Survey
from fgc.runtime.planning.job import Job

SAMPLERS = ("gibbs", "tempering", "importance", "rejection")
VARIATIONAL = ("meanfield", "bp", "minibucket")
_AVERAGES = (*SAMPLERS, *VARIATIONAL)
_QUERIES = {  # what each is called, and the approximate methods that can answer it
    "marginals": ("marginals", _AVERAGES),
    "joint": ("a joint table", _AVERAGES),
    "expect": ("an expectation", _AVERAGES),
    "entropy": ("the entropy", ("ais", *_AVERAGES)),
    "logz": ("log Z", ("ais", *_AVERAGES)),
    "sample": ("samples", (*SAMPLERS, "meanfield")),
    "map": ("a MAP state", ("graphcut", "trws", "anneal", "icm", "gibbs", *VARIATIONAL)),
    "marginal_map": ("a marginal MAP state", _AVERAGES),
    "max_marginals": ("max-marginals", ("minibucket",)),
    "top": ("the best few states", ()),
}
_BY_COMPONENT = ("marginals", "logz", "sample", "map")
_SEARCH_SHARE = 0.1  # of the time: about what the search for an exact plan has taken when it fails
_EASY_SHARE = 0.3  # of the time, for the components that are solved exactly beside approximate ones


@dataclass(frozen=True, eq=False)
class Plan:
    query: str
    methods: tuple[str, ...]  # the choice, and then any others that are tried or that add a bound
    reason: str
    variables: int  # those with a choice of states
    factors: int
    time: float
    costs: dict[str, float]  # for each method, the seconds of one core that its shortest useful run takes
    survey: Survey | None = field(default=None, repr=False)
    easy: Array | None = field(default=None, repr=False)  # bool [variables]: those that are solved exactly all the same

    @property
    def method(self) -> str:
        return self.methods[0]

    @property
    def exact(self) -> Survey:
        assert self.survey is not None  # the plan of an approximate method that was asked for has none
        return self.survey

    @property
    def width(self) -> int | None:
        """Of the best elimination order found; where that was given up, the width that it had reached."""
        return self.survey.width if self.survey else None

    def __str__(self) -> str:
        lines = [f"{self.variables:,} free variables, {self.factors:,} factors"]
        if self.survey and self.width is not None:
            lines[0] += f", width {self.width}{' or more' * (self.survey.seconds == math.inf)}"
        lines.append(f"least cost of {_QUERIES[self.query][0]}, against time = {self.time:g} s:")
        for method, seconds in self.costs.items():
            lines.append(f"  {'*' if method == self.method else ' '} {method:<11}{duration(seconds)}")
        return "\n".join([*lines, f"method: {self.method}, since {self.reason}"])


def duration(seconds: float) -> str:
    if seconds == math.inf:
        return "out of reach"
    return f"{seconds * 1e3:.2g} ms" if seconds < 0.09 else f"{seconds:.2g} s" if seconds < 90 else f"{seconds:,.0f} s"


def check(query: str, method: str) -> None:
    if query not in _QUERIES:
        raise OptionError(f"unknown query `{query}`", hint=f"the queries are {listing(_QUERIES, len(_QUERIES))}")
    noun, methods = _QUERIES[query]
    if method not in ("auto", "exact", *methods):
        hint = f"the methods that can are {listing(['exact', *methods], 12)}"
        raise OptionError(f"the method `{method}` cannot give {noun}", hint=hint)


def choose(
    problem: Problem, query: str, job: Job, pose: Posing | None = None, last: Array | None = None, *, full: bool = False
) -> Plan:
    """It costs only the methods that bear on the choice, unless the plan is to be shown in `full`."""
    asked, graph = job.options.method, problem.graph
    check(query, asked)
    survey = exactly.survey(problem, query, job, pose, last) if full or asked in ("auto", "exact") else None
    costs = {"exact": survey.seconds} if survey else {}
    if full or (asked == "auto" and costs["exact"] > job.left):
        from fgc.runtime.planning.costs import least_seconds

        costs |= least_seconds(problem, _QUERIES[query][1], job)
    easy = None
    if asked != "auto" or survey is None:
        methods, reason = [asked], "it was asked for"
    elif survey.seconds <= job.left:
        methods, reason = ["exact"], f"it needs about {duration(survey.seconds)}"
    elif survey.seconds <= min(costs.get("meanfield", 0), costs.get("bp", 0)) * 4 < math.inf:
        methods, reason = ["exact"], f"it needs about {duration(survey.seconds)}, and no other method is much faster"
    elif query in ("top", "max_marginals"):
        message = f"only exact inference gives {_QUERIES[query][0]}, and it needs about {duration(survey.seconds)}"
        raise survey.refusal or LimitError(message, hint='raise the `time` option, or set `method` to "exact"')
    else:
        methods, reason = _approximate(problem, query, costs, job)
        job.spend(_SEARCH_SHARE * job.left)
        cost = "is out of reach" if survey.seconds == math.inf else f"would take {duration(survey.seconds)}"
        reason = f"exact inference {cost}, and {reason}"
        if query in _BY_COMPONENT and problem.circuit is None and (easy := _easy(survey, job)) is not None:
            reason += f"; {np.count_nonzero(easy & (graph.card > 1)):,} variables in small components are exact"
    free = int(np.count_nonzero(graph.card > 1))
    return Plan(query, tuple(methods), reason, free, graph.factors, job.options.time, costs, survey, easy)


def _easy(survey: Survey, job: Job) -> Array | None:
    """The variables of the cheapest components, if any of those has a choice of states."""
    assert survey.analysis is not None
    costs, component = survey.analysis.costs, survey.analysis.component
    cheapest = np.argsort(costs, kind="stable")
    cheap = np.isin(component, cheapest[np.cumsum(costs[cheapest]) <= _EASY_SHARE * job.left])
    whole = components(survey.problem.graph)  # the analysis also cuts at variables that zeros leave one state
    easy: Array = np.bincount(whole, ~cheap)[whole] == 0
    return easy if (survey.problem.graph.card[easy] > 1).any() and not easy.all() else None


def _approximate(problem: Problem, query: str, costs: dict[str, float], job: Job) -> tuple[list[str], str]:
    from fgc.runtime.variational.factors import constrained

    fit = {method for method, seconds in costs.items() if seconds <= job.left}
    zeros = problem.circuit is None and constrained(problem.graph, problem.theta)
    if query == "map":
        return _decoders(fit, costs)
    chains = "ais" if query in ("logz", "entropy") else "gibbs"
    guided = "importance" in fit and not (job.options.sweeps or job.options.chains or job.options.blocks != "auto")
    if guided and (zeros or chains == "ais" or chains not in fit):
        why = "zeros can trap a chain" if zeros else "mini-buckets fit to guide a sampler"
        return ["importance", *[chains] * (chains in fit)], why
    fixed_point = "bp" if "bp" in fit or (zeros and costs.get("bp", math.inf) < math.inf) else "meanfield"
    if chains in fit or job.options.sweeps or query in ("sample", "joint", "marginal_map"):
        why = "enough sweeps fit" if chains in fit else "this query needs draws"
        return [chains, *["importance"] * guided], why
    why = "belief propagation does" if fixed_point == "bp" else "mean field is the cheapest"
    return [fixed_point], f"too few sweeps of a sampler fit, but {why}"


def _decoders(fit: set[str], costs: dict[str, float]) -> tuple[list[str], str]:
    reasons = {
        "graphcut": "the pair factors suit graph cuts",
        "trws": "the factors are over pairs, for which TRW-S gives a state and a bound",
        "minibucket": "mini-buckets fit to guide and bound a search",
        "anneal": "enough sweeps fit",
    }
    methods = [method for method in reasons if method in fit or (method == "graphcut" and costs[method] < math.inf)]
    return (methods, reasons[methods[0]]) if methods else (["icm"], "too few sweeps of annealing fit")
