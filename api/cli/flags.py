"""The values of `--set`, `--data` and `--observe`, and of options."""

from __future__ import annotations

import os
import re
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from fgc.base.errors import Error, OptionError, Source
from fgc.compiler.checker.constants import literal
from fgc.compiler.checker.expressions import Expressions
from fgc.compiler.checker.names import Resolver
from fgc.grammar.parse import parse_expression
from fgc.runtime.core.reading import READERS as READ_OPTIONS
from fgc.runtime.core.reading import split as checked_reading

_OBSERVATION = re.compile(r"""([^\[\]=]+?\s*(?:\[(?:"[^"]*"|[^\]])*\])?)\s*(=|(?<=[\s\]])in\b(?![^={]*=))(.+)""", re.S)


def value(flag: str, text: str) -> Any:
    """A constant, as the language writes it; a bare word is a label."""
    try:
        return literal(Expressions(), Resolver().resolve(parse_expression(Source(flag, text)), {}), words=True)
    except Error as error:
        raise OptionError(error.message, error.span, error.hint) from None


def constants(flags: Sequence[str]) -> dict[str, Any]:
    pairs = [flag.partition("=") for flag in flags]
    for name, _, text in pairs:
        if not text:
            raise OptionError(f"`--set {name}` gives no value", hint="as in `--set K=8`")
    is_path = re.compile(r"[^\"'\[{]*\.[A-Za-z]\w*").fullmatch  # the file of a constant with a `text` axis
    return {name.strip(): text if is_path(text) else value("--set", text) for name, _, text in pairs}


def options(given: dict[str, Any]) -> dict[str, Any]:
    """Those that are lists, mappings or arithmetic, such as `2/704`, are worked out; the rest stay text."""
    worked_out = re.compile(r"[\[{].*|[0-9.eE ]+[/*][0-9.eE /*]+", re.S)
    found = {"fixed": _fixed(given["fixed"])} if "fixed" in given else {}
    others = {name: text for name, text in given.items() if name not in found}
    return found | {
        name: value(f"--{name}", text) if worked_out.fullmatch(text) else text for name, text in others.items()
    }


def _fixed(flags: Sequence[str]) -> dict[str, Any]:
    """Each flag is a mapping, or items such as `move[0, 1]=0.1` between commas. A name alone keeps its value."""
    found: dict[str, Any] = {}
    for flag in flags:
        rest = flag.strip()[1:-1] if flag.strip().startswith("{") and flag.strip().endswith("}") else flag
        for item in _outside_brackets(rest, ","):
            name, *written = _outside_brackets(item, "=:")
            found[name.strip().strip("\"'")] = value("--fixed", "=".join(written)) if written else None
    return found


def _outside_brackets(text: str, marks: str) -> list[str]:
    """The parts between those of the marks that stand in no brackets or quotes."""
    parts, depth = [""], 0
    for token in re.findall(r"""\"(?:[^"\\]|\\.)*"|'[^']*'|.""", text, re.S):
        depth += (token in "[{(") - (token in "]})")
        if depth or token not in marks:
            parts[-1] += token
        else:
            parts.append("")
    return parts


def reading(arguments: Namespace) -> dict[str, Any]:
    """The options of reading that were given. Labels are parted by commas, or written as a list or a mapping."""
    given = {name: found for name in READ_OPTIONS if (found := getattr(arguments, name, None)) is not None}
    for name in given.keys() & {"missing", "label_names"}:
        text = ",".join(given[name])
        written = text.startswith(("[", "{")) and not re.match(r"\[\w+\]", text)  # a tag may be `[PAD]`
        given[name] = value(f"--{name}", text) if written else [label.strip() for label in text.split(",")]
    return checked_reading(given)[0]


def sources(flags: Sequence[str]) -> list[Any]:
    """Paths, and then one mapping of those that are given by name."""
    paths, named = list[str](), list[dict[str, str]]()
    for flag in flags:
        name, _, path = flag.partition("=")
        if path and name.isidentifier() and not os.path.exists(flag):
            if not named or name in named[-1]:
                named.append({})
            named[-1][name] = path
        else:
            paths.append(flag)
    return [*paths, *named]


def observation(flag: str) -> dict[str, Any]:
    """A label needs no quotes, however odd it is."""
    match = _OBSERVATION.fullmatch(flag.strip())
    if not match:
        raise OptionError(f"`{flag}` is not an observation", hint="write 'y[0]=sun' or 'y[0] in {sun, fog}'")
    target, text = match[1].strip(), match[3].strip()
    if text.startswith(("[", '"')) or (text.startswith("{") and ('"' in text or ":" in text)):
        return {target: value("--observe", text)}
    if text.startswith("{") and text.endswith("}"):
        return {target: {label.strip() for label in text[1:-1].split(",") if label.strip()}}
    if match[2] == "in":
        raise OptionError(f"`{text}` is not a set of labels", hint="write 'y[0] in {sun, fog}'")
    return {target: text}
