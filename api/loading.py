"""Models from text and from files."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

from fgc.base import files
from fgc.base.errors import DataError, ModelError, ModelWarning, OptionError, Source, listing, nearest
from fgc.compiler.checker.commands import QUERIES
from fgc.compiler.checker.lookups import Declaration, LookupEntries
from fgc.compiler.checker.statements import check, of_network
from fgc.compiler.ir.program import Command
from fgc.compiler.network import Network
from fgc.grammar.parse import parse
from fgc.model import Model
from fgc.runtime import formats
from fgc.runtime.core import options, reading
from fgc.runtime.formats import fg
from fgc.runtime.learning import options as fit_options
from fgc.runtime.learning.posterior.options import READERS as DRAW_OPTIONS
from fgc.runtime.predictive.options import COMMAND_READERS


def compile(text: str, consts: Mapping[str, Any] | None = None) -> Model:
    """The model that a text describes. `consts` overrides constants and fixes sizes; imports start in this folder."""
    if not isinstance(text, str):
        raise OptionError(f"a model's text is a string, not {type(text).__name__}", hint="`fgc.load` reads a file")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return from_source(Source("<model>", text), consts, Path())


def load(
    path: files.PathLike,
    consts: Mapping[str, Any] | None = None,
    *,
    encoding: str | None = None,
    format: str | None = None,
) -> Model:
    """A .fg program, a saved .fgm, or a network of tables. `format` stands in for the file's ending."""
    name, kind = os.fspath(path), formats.format_of(path, format)
    if kind == "fg":
        source = Source(name, files.read_text(name, encoding))
        fg.refuse_libdai(source.text, name)
        if format is None and files.suffix(name) != ".fg":
            _require_program(source)
        return from_source(source, consts, Path(name).parent, encoding)
    if kind == "fgm":
        from fgc import storage

        return storage.load(Model, name, consts)
    if consts:
        raise OptionError(f"a .{kind} file has no const or size `{next(iter(consts))}`")
    return Model.of(of_network(_network(name, kind, encoding), name))


def _network(path: files.PathLike, kind: str, encoding: str | None) -> Network:
    from fgc.runtime.formats import networks

    tables = formats.read(path, kind, encoding)
    return networks.of_nodes(tables) if isinstance(tables, tuple) else tables


def _require_program(source: Source) -> None:
    """A file of an unknown ending is taken for a program. If it is none, the cause may be its format."""
    try:
        parse(source)
    except ModelError as error:
        formats_hint = f"if this is no .fg program, name its format (`--model-format`): {listing(formats.NAMES[1:])}"
        raise ModelError(error.message, error.span, "; ".join(filter(None, [error.hint, formats_hint]))) from None


def from_source(source: Source, consts: Mapping[str, Any] | None, folder: Path, encoding: str | None = None) -> Model:
    if not isinstance(consts, Mapping | None):
        raise OptionError(f"`consts` is a mapping from names to values, not {type(consts).__name__}")
    program = check(source, consts or {}, partial(_find, folder, encoding), partial(_entries, folder, encoding))
    for command in program.commands:
        _check_options(command)
    model = Model.of(program, consts)
    for warning in program.warnings:
        warnings.warn(warning, ModelWarning, stacklevel=3)
    return model


def _check_options(command: Command) -> None:
    """Checks a command's options. That is not done in the checker, which knows nothing of the runtime."""
    by_verb = {"learn": fit_options.READERS, "sample_weights": DRAW_OPTIONS, **COMMAND_READERS}
    readers = {"load": {}, **by_verb}.get(command.verb, options.READERS)
    readers = readers if command.verb in QUERIES else {**readers, **reading.READERS}
    later = {"learn": fit_options.PATHS, "evaluate": ("targets", "example_weights"), "load": ()}
    later |= dict.fromkeys(("simulate", "residuals", "components"), ())
    own = (
        ("along",) * (command.verb == "filter")
        if command.verb in QUERIES
        else later.get(command.verb, ("example_weights",))
    )
    try:
        options.checked({name: value for name, value in command.options.items() if name not in own}, readers)
    except OptionError as error:
        raise ModelError(error.message, command.span, error.hint) from None


def _entries(folder: Path, encoding: str | None, path: str, declared: Declaration) -> LookupEntries:
    from fgc.runtime.data.lookups import read_entries

    try:
        return read_entries(os.fspath(folder / path), declared, encoding)
    except OptionError as error:
        raise ModelError(error.message, declared.span, error.hint) from None


def _find(folder: Path, encoding: str | None, key: str) -> str:
    if not (key.startswith("<") and key.endswith(">")):
        try:
            if (kind := formats.format_of(key)) in ("fg", "fgm"):
                return files.read_text(folder / key, encoding)
            return fg.text(_network(folder / key, kind, encoding))
        except DataError as error:
            raise ModelError(f"{error.file or key} {error.message}", hint=error.hint) from None
    modules = {
        file.name.removesuffix(".fg"): file
        for file in resources.files("fgc.stdlib").iterdir()
        if file.name.endswith(".fg")
    }
    if key[1:-1] not in modules:
        hint = nearest(key[1:-1], modules) or f"it has {listing(sorted(modules))}; a file's name goes in quotes"
        raise ModelError(f"the standard library has no module `{key[1:-1]}`", hint=hint)
    return modules[key[1:-1]].read_text("utf-8")
