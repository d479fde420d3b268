"""The values of `--set`, `--data` and `--observe`, and of options."""

from __future__ import annotations

import math
import os
import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from fgc.base.errors import Error, OptionError, Source
from fgc.compiler.checker.constants import literal
from fgc.compiler.checker.expressions import Expressions
from fgc.compiler.checker.names import Resolver
from fgc.grammar.parse import parse_expression
from fgc.runtime.core.reading import READERS as READ_OPTIONS
from fgc.runtime.core.reading import split as checked_reading

_STEPS, _MOST_MODELS, _MOST_ROWS = 50, 1000, 10**6  # of a range of reals; of combinations
_OBSERVATION = re.compile(r"""([^\[\]=]+?\s*(?:\[(?:"[^"]*"|[^\]])*\])?)\s*(=|(?<=[\s\]])in\b(?![^={]*=))(.+)""", re.S)


def value(flag: str, text: str) -> Any:
    """A constant, as the language writes it; a bare word is a label."""
    try:
        return literal(Expressions(), Resolver().resolve(parse_expression(Source(flag, text)), {}), words=True)
    except Error as error:
        raise OptionError(error.message, error.span, error.hint) from None


def constants(flags: Sequence[str]) -> dict[str, Any]:
    return {name: _constant("--set", text) for name, text in by_name("--set", flags).items()}


def _constant(flag: str, text: str) -> Any:
    is_path = re.fullmatch(r"[^\"'\[{]*\.[A-Za-z]\w*", text)  # the file of a constant with a `text` axis
    return text if is_path else value(flag, text)


def by_name(flag: str, given: Sequence[str]) -> dict[str, str]:
    pairs = [text.partition("=") for text in given]
    for name in (name for name, _, text in pairs if not text):
        raise OptionError(f"`{flag} {name}` gives no value", hint=f"as in `{flag} K=8`")
    return {name.strip(): text for name, _, text in pairs}


def crossed(option: str, given: Mapping[str, Any], *, whole: bool) -> list[dict[str, Any]]:
    """Every combination of values. Text may list them between commas, or be a range of `whole` numbers or of reals."""
    each = [_several(option, text, whole) if isinstance(text, str) else text for text in given.values()]
    each = [values if isinstance(values, list) else [values] for values in each]
    most = _MOST_MODELS if whole else _MOST_ROWS
    if not 0 < math.prod(map(len, each)) <= most:
        raise OptionError(f"`{option}` must give from 1 to {most:,} combinations of values")
    return [dict(zip(given, values, strict=True)) for values in product(*each)]


def _several(option: str, text: str, whole: bool) -> list[Any]:
    if not (ends := re.fullmatch(r"\s*([-+\d.eE]+?)\s*\.\.\s*([-+\d.eE]+)\s*", text)):
        return [_constant(option, item.strip()) for item in _outside_brackets(text, ",")]
    low, high = (value(option, end) for end in ends.groups())
    if not whole:
        return [float(f"{low + (high - low) * k / _STEPS:.12g}") for k in range(_STEPS + 1)]
    if type(low) is not int or type(high) is not int:
        raise OptionError(f"`{text}` is no range of whole numbers", hint="list other values between commas")
    return list(range(low, min(high, low + _MOST_MODELS) + 1))


def options(given: dict[str, Any]) -> dict[str, Any]:
    """The options' values. Lists, mappings and arithmetic, such as `2/704`, are worked out; the rest stay text."""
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
