"""The command line's words and flags."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any

from fgc import __version__
from fgc.runtime.core.options import METHODS
from fgc.runtime.core.options import READERS as QUERY_OPTIONS
from fgc.runtime.core.reading import READERS as READ_OPTIONS
from fgc.runtime.formats import NAMES
from fgc.runtime.learning.options import READERS as FIT_OPTIONS

_HELP = {
    "method": ", ".join(METHODS),
    "time": "seconds of work to plan for (10)",
    "memory": "for tables and chains (4GB)",
    "seed": "the same seed gives the same answer",
    "threads": "(all cores)",
    "blocks": "auto, single or trees",
    "device": "cpu or cuda",
    "objective": "likelihood, pseudolikelihood or ssvm",
    "l2": "a number, or by weight: '{a: 0.1, b: 0}' (0; 1/N for text, sparse or over 1,000 weights)",
    "restarts": "starts, of which the best is kept (1; 10 with hidden variables)",
    "example_weights": "a column's name, or a file of numbers",
    "l1": "as l2 (0)",
    "fixed": "weights or entries that keep a value: 'sd=1, move[0,1]=0.1'",
}
_SOURCE = "[NAME=]FILE"
_AFTER_A_FIT = {
    "summary": "print standard errors, intervals, AIC and BIC",
    "simulate": "write the examples with their variables drawn anew",
    "residuals": "write quantile residuals beside the examples' rows",
    "components": "print a number's distribution in each hidden state",
    "compare": "fit with each value of `--set K=1..5`, or each further model, and print AIC and BIC",
}
_SUMMARIES, _SWITCH = ("summary", "run"), {"action": "store_true"}
_OWN_FLAGS: dict[str, tuple[tuple[str, ...], dict[str, Any]]] = {  # with the commands that have them
    "along": (("query", "run"), {"metavar": "AXIS", "help": "the axis of time in `filter`, if factors cross several"}),
    "observations": ((*_SUMMARIES, "compare"), {"metavar": "N", "help": "for BIC (the rows of a long table)"}),
    "level": (_SUMMARIES, {"metavar": "X", "help": "of the intervals (0.95)"}),
    "robust": (_SUMMARIES, {**_SWITCH, "help": "take standard errors from the sandwich over examples"}),
    "covariance": (_SUMMARIES, {**_SWITCH, "help": "print the covariance of the weights too"}),
    "of": (_SUMMARIES, {"action": "append", "metavar": "EXPR", "help": "print an expression's interval too"}),
    "over": (_SUMMARIES, {"action": "append", "metavar": "dose=0..2", "help": "for `--of`: a range, or 'dose=1,2,4'"}),
    "profile": (_SUMMARIES, {"action": "append", "metavar": "EXPR", "help": "print its profile interval too"}),
    "complete": (("simulate",), {**_SWITCH, "help": "keep the hidden variables, and fill the gaps"}),
    "target": (("residuals", "components"), {"metavar": "NAME", "help": "the variable, if there are several"}),
    "bootstrap": (("compare", "run"), {"metavar": "N", "help": "test each model against the last, by N data sets"}),
}


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Parses the command line.

    `options` holds the query and fit options that were given, as text; and `own`, those of single commands.
    """
    top = argparse.ArgumentParser(prog="fgc", description="A language and compiler for discrete factor graphs.")
    top.add_argument("--version", action="version", version=f"fgc {__version__}")
    commands = top.add_subparsers(dest="action", required=True, metavar="COMMAND")

    def command(name: str, does: str, *, flags: bool = True) -> argparse.ArgumentParser:
        parser = commands.add_parser(name, help=does, description=does[0].upper() + does[1:] + ".", allow_abbrev=False)
        parser.set_defaults(action=name.replace("-", "_"), scheduler=None, workers=None)
        if name != "cache":
            parser.add_argument("model", metavar="MODEL", help="a .fg or .fgm file, or a network: .uai, .bif, ...")
            parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="a const or a size")
            parser.add_argument("--encoding", help="of the model and the data (utf-8)")
            parser.add_argument("--model-encoding", metavar="ENCODING", help="of the model, if the data's differs")
            parser.add_argument("--model-format", metavar="FORMAT", help=f"whatever its ending: {', '.join(NAMES)}")
        if flags or name == "convert":
            _add_reading(parser)
        if flags:
            _add_flags(parser)
        return parser

    command("run", "carry out a file's commands; with none, print marginals")
    command("check", "print a model's errors and warnings", flags=False).add_argument("--json", action="store_true")
    explain = command("explain", "print sizes, treewidth, each method's cost, and the choice with its reason")
    explain.add_argument("kind", nargs="?", metavar="KIND", help="the query to plan (the file's first, or marginals)")
    explain.add_argument("--code", action="store_true", help="print the emitted kernels, and the plan's function")
    explain.add_argument("--draw", metavar="FILE", help="draw the factor graph: a picture, or .dot")
    query = command("query", "answer one query")
    query.add_argument(
        "kind",
        metavar="KIND",
        help="marginals, filter, joint, map, top, sample, logz, entropy, expect, maxmarginals or factor",
    )
    query.add_argument(
        "targets", nargs="*", metavar="TARGET", help="such as y or 'y[3]'; or a count, an expression, a factor's name"
    )
    command("learn", "fit the weights, and save them with -o").add_argument("files", nargs="*", metavar=_SOURCE)
    for name, does in _AFTER_A_FIT.items():
        command(name, does).add_argument("files", nargs="*", metavar=_SOURCE)
    for name, (verbs, settings) in _OWN_FLAGS.items():
        for verb in verbs:
            commands.choices[verb].add_argument(f"--{name}", dest=f"own_{name}", default=None, **settings)
    drawing = command("sample-weights", "draw the weights from their posterior, and save the draws with -o")
    drawing.add_argument("files", nargs="*", metavar=_SOURCE)
    for name, default in {"draws": 1000, "warmup": 500, "target_accept": 0.8}.items():
        drawing.add_argument(f"--{name.replace('_', '-')}", dest=f"option_{name}", metavar="X", help=f"({default})")
    for parser in (command("predict", "decode every example"), command("evaluate", "print accuracy and mean NLL")):
        parser.add_argument("files", nargs="+", metavar=_SOURCE)
        parser.add_argument("--target", action="append", default=[], metavar="NAME", help="a variable to hide (all)")
    commands.choices["predict"].add_argument("--keep", action="store_true", help="keep the labels that the file has")
    for name in ("run", "query", "learn", "predict", "evaluate"):
        cluster = commands.choices[name].add_mutually_exclusive_group()
        cluster.add_argument("--scheduler", metavar="ADDRESS", help="work on the Dask cluster of that scheduler")
        cluster.add_argument("--workers", metavar="N", help="work on a Dask cluster of N processes on this machine")
    convert = command("convert", "write a model as .fg, .uai or .bif", flags=False)
    convert.add_argument("output", metavar="OUT")
    convert.add_argument("--data", action="append", default=[], metavar=_SOURCE, help="the data of a .fg model")
    convert.add_argument("--observe", action="append", default=[], metavar="'y[0]=sun'", help="for OUT.evid")
    command("cache", "print the kernel cache's folder and size", flags=False).add_argument(
        "--clear", action="store_true"
    )

    # Flags may come between a command's words, which argparse allows only in a parser without subcommands.
    chosen = commands.choices.get(argv[0]) if argv else None
    arguments = chosen.parse_intermixed_args(argv[1:]) if chosen else top.parse_args(argv)
    given = {name.removeprefix("option_"): v for name, v in vars(arguments).items() if name.startswith("option_")}
    arguments.options = {name: value for name, value in given.items() if value is not None}
    own = {name: vars(arguments).get(f"own_{name}") for name in _OWN_FLAGS}
    arguments.own = {name: value for name, value in own.items() if value is not None}
    return arguments


def _add_reading(parser: argparse.ArgumentParser) -> None:
    group, switch = parser.add_argument_group("reading data"), argparse.BooleanOptionalAction
    group.add_argument("--format", help="of text files, whatever their endings: csv, tsv, conll, jsonl, fasta, ...")
    group.add_argument("--header", action=switch, help="whether a table in a text file has one")
    group.add_argument("--sheet", metavar="NAME", help="of an Excel workbook, by name or number")
    group.add_argument("--regroup", action=switch, help="whether rows with one id are one example, wherever they lie")
    group.add_argument("--drop-incomplete", action=switch, help="whether to leave out examples that lack needed data")
    group.add_argument("--missing", action="append", metavar="'NA,?'", help="mean no label; or by name: '{y: 255}'")
    group.add_argument("--sets", action=switch, help="whether a|b in a table is a set of labels (in a closed domain)")
    group.add_argument("--label-names", "--label_names", action="append", metavar="O,B,I", help="for tags 0, 1, ...")


def _add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", action="append", default=[], metavar=_SOURCE, help="data or evidence")
    parser.add_argument("--observe", action="append", default=[], metavar="'y[0]=sun'", help="or 'y[0] in {sun, fog}'")
    parser.add_argument("--intervene", action="append", default=[], metavar="smoke=yes", help="set, and cut its `~`")
    parser.add_argument("--json", action="store_true", help="print results as JSON")
    parser.add_argument("--plot", metavar="FILE", help="draw the last result")
    parser.add_argument("-o", "--output", metavar="FILE", help="save the result; the ending tells the format")
    group = parser.add_argument_group("query and fit options")
    for name in {**QUERY_OPTIONS, **FIT_OPTIONS}:
        if name not in ("client", *READ_OPTIONS):
            flags = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
            action = "append" if name == "fixed" else "store"
            group.add_argument(*flags, action=action, dest=f"option_{name}", metavar="X", help=_HELP.get(name))
