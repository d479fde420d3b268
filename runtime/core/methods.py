"""The table of inference methods, in the planner's order of preference. Options, errors and help derive from it."""

from __future__ import annotations

from dataclasses import replace
from typing import get_args

from fgc.compiler.plan import Goal, Method

Goals = frozenset[Goal]

_EVERY = Goals(get_args(Goal))
_MAP, _LOG_Z, _GRADIENT = Goals({"map"}), Goals({"log_z"}), Goals({"gradient"})
_SAMPLED = Goals({"marginals", "mean", "draws"})
_BELIEVED = Goals({"marginals", "log_z", "entropy"})
_PRUNED = Goals({"marginals", "log_z", "map"})
_ITERATIVE = frozenset({"iterations", "tol"})
_CHAINS = frozenset({"chains", "sweeps", "blocks"})
_STEADY_CHAINS = _CHAINS | {"burn", "thin"}

_EXACT = Method("exact", "exact.select:ExactInference", "exact", _EVERY, _EVERY)
_GIBBS = Method(
    "gibbs",
    "mcmc.estimator:MCMC",
    "sampler",
    _SAMPLED | _MAP | _GRADIENT,
    _SAMPLED,
    _STEADY_CHAINS,
    "enough sweeps fit",
)
_TEMPERING = replace(_GIBBS, name="tempering", goals=_SAMPLED)
_SWENDSEN_WANG = replace(_TEMPERING, name="swendsenwang", options=_STEADY_CHAINS - {"blocks"})
_MODES = Method(
    "modes",
    "importance.modes:WeighedModes",
    "sampler",
    _SAMPLED | _LOG_Z,
    _SAMPLED | _LOG_Z,
    frozenset({"chains", "burn", "blocks"}),
    "enough sweeps fit",
)
_AIS = Method("ais", "mcmc.ais:AnnealedImportanceSampling", "sampler", _LOG_Z, _LOG_Z, _CHAINS, "enough sweeps fit")
_IMPORTANCE = Method(
    "importance",
    "importance.estimator:ImportanceSampling",
    "sampler",
    _SAMPLED | _LOG_Z,
    _SAMPLED | _LOG_Z,
    _ITERATIVE | {"blocks"},
    "mini-buckets fit to guide a sampler",
)
_BP = Method(
    "bp",
    "variational.engines:LoopyBP",
    "variational",
    _BELIEVED | _GRADIENT | {"mean"},
    _BELIEVED,
    _ITERATIVE,
    "too few sweeps of a sampler fit",
)
BP_SEARCH = replace(_BP, kind="search", goals=_MAP, unasked=_MAP, reason="enough iterations of max-product fit")
_MEAN_FIELD = replace(
    _BP,
    name="meanfield",
    engine="variational.engines:MeanFieldInference",
    goals=_BP.goals | _MAP | {"draws"},
    options=_ITERATIVE | {"blocks"},
    reason="too few sweeps of a sampler fit, and too few iterations of belief propagation",
    crude=True,
    bound=True,
)
_MINI_BUCKETS = Method(
    "minibucket",
    "variational.engines:MiniBucketElimination",
    "variational",
    _BELIEVED | _GRADIENT | {"mean", "max_marginals"},
    _LOG_Z,
    _ITERATIVE,
    "mini-buckets fit, and nothing better does",
    crude=True,
    bound=True,
)
_ANNEAL = Method("anneal", "mcmc.annealing:SimulatedAnnealing", "search", _MAP, _MAP, _CHAINS, "enough sweeps fit")

_ON_THE_CPU = (
    _EXACT,
    Method(
        "pruning",
        "exact.pruning:Pruning",
        "pruning",
        _PRUNED | _GRADIENT,
        _PRUNED,
        reason="it fits once a pass over the pair factors has pruned the labels",
    ),
    _GIBBS,
    _SWENDSEN_WANG,
    _IMPORTANCE,
    _AIS,
    replace(_AIS, name="swendsenwang", options=_CHAINS - {"blocks"}),
    _MODES,
    _TEMPERING,
    replace(_AIS, name="gibbs", unasked=Goals()),
    replace(_AIS, name="tempering", unasked=Goals()),
    replace(_IMPORTANCE, name="rejection", unasked=Goals()),
    _BP,
    _MEAN_FIELD,
    _MINI_BUCKETS,
    Method("ganak", "exact.ganak:ModelCounting", "counter", _LOG_Z, _LOG_Z),
    Method(
        "trws",
        "variational.trws:TRWS",
        "search",
        _MAP,
        _MAP,
        _ITERATIVE,
        "the factors are over pairs, for which TRW-S gives a state and a bound",
    ),
    Method("graphcut", "search.graph_cuts:GraphCuts", "search", _MAP, _MAP, reason="the pair factors suit graph cuts"),
    Method(
        "minibucket",
        "importance.beam:BeamSearch",
        "search",
        _MAP,
        _MAP,
        _ITERATIVE,
        "mini-buckets fit to guide and bound a search",
    ),
    BP_SEARCH,
    _ANNEAL,
    Method(
        "icm",
        "mcmc.annealing:IteratedConditionalModes",
        "search",
        _MAP,
        _MAP,
        frozenset({"iterations"}),
        "too few sweeps of annealing fit",
        crude=True,
    ),
)
_ON_A_GPU = tuple(
    replace(method, engine=f"cuda.engines:{engine}", goals=goals, unasked=goals, place="cuda")
    for method, engine, goals in [
        (_EXACT, "ExactOnGPU", _BELIEVED | _MAP | _GRADIENT),
        (_GIBBS, "MCMCOnGPU", _SAMPLED | _GRADIENT),
        (_BP, "LoopyBPOnGPU", _BELIEVED | _MAP | _GRADIENT),
        (_MEAN_FIELD, "MeanFieldOnGPU", _BELIEVED | _MAP | _GRADIENT),
    ]
)
_SPREAD = {_GIBBS.engine: "SpreadMCMC", _AIS.engine: "SpreadAIS", _ANNEAL.engine: "SpreadAnnealing"}
_ON_A_CLUSTER = tuple(
    replace(method, engine=f"cluster.runs:{_SPREAD[method.engine]}", place="dask")
    if method.engine in _SPREAD
    else method
    for method in _ON_THE_CPU
)

METHODS = {"cpu": _ON_THE_CPU, "cuda": _ON_A_GPU, "dask": _ON_A_CLUSTER}
NAMES = tuple(dict.fromkeys(method.name for method in _ON_THE_CPU))
