"""Carrying out commands, those of a file and those of the command line."""

from __future__ import annotations

import argparse
import glob
import os
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, product
from typing import TYPE_CHECKING, Any

from fgc.base import files
from fgc.base.errors import DataError, ModelError, OptionError
from fgc.cli import flags
from fgc.compiler.ir.program import Command
from fgc.loading import load
from fgc.runtime import formats
from fgc.runtime.core import options as query_options
from fgc.runtime.learning import options as fit_options
from fgc.runtime.learning.example_weights import is_column
from fgc.runtime.predictive.options import COMMAND_READERS
from fgc.runtime.queries.interventions import Intervention

if TYPE_CHECKING:
    from fgc.model import Model
    from fgc.posterior import Posterior

_METHODS = {"logz": "log_z", "maxmarginals": "max_marginals", "factor": "factor_marginals"}
_SHARED = ("seed", "threads", "memory", "device", "client")  # other options that both take are the queries' alone
NETWORKS = (".fg", ".uai", ".bif")  # the endings under which a model can be written as tables
GIVING = ("load", "observe", "intervene")
PREPARING = (*GIVING, "learn")
_READING = ("load", "learn", "evaluate", "sample_weights", *COMMAND_READERS)


@dataclass(frozen=True)
class Outcome:
    """What one command gave. `result` is a query's result, an evaluation or, for `learn`, the fitted model."""

    command: Command
    result: Any
    posterior: Posterior | None = None  # that a query asked


class FitInterrupted(KeyboardInterrupt):
    """Ctrl-C, which a fit caught in order to return its best weights. No later command may run on those."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


def _load(arguments: argparse.Namespace, consts: Mapping[str, Any], other: str | None = None) -> Model:
    encoding = arguments.model_encoding or arguments.encoding
    try:
        return load(
            other or arguments.model, consts, encoding=encoding, format=None if other else arguments.model_format
        )
    except DataError as error:
        if error.message == f"is not {arguments.encoding} text":
            error.hint = "`--encoding` is the model's too; give it its own, as in `--model-encoding utf-8`"
        raise


def _note_inputs(sources: Iterable[Any]) -> None:
    from fgc.runtime.data.sources import matches

    for path in chain.from_iterable(each.values() if isinstance(each, dict) else [each] for each in sources):
        with suppress(DataError):  # a missing input is for its reader to report
            for file in matches(path) or [path]:
                files.note_input(file)


class Script:
    """A model, with the example that its queries run on. Flags have the last word over the file."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        given, self.reading = flags.options(arguments.options), flags.reading(arguments)
        given |= {} if arguments.client is None else {"client": arguments.client}
        learning, drawing = arguments.action in ("learn", "compare"), arguments.action == "sample_weights"
        self._draw_flags, given = (given, {}) if drawing else ({}, given)
        self.query_flags = {} if learning else {n: v for n, v in given.items() if n in query_options.READERS}
        self.fit_flags = {
            n: v for n, v in given.items() if n not in self.query_flags or (n in _SHARED and n in fit_options.READERS)
        }
        scoring = arguments.action in ("evaluate", "summary") and "example_weights" in given  # of their own files
        self._weighting = {"example_weights": self.fit_flags.pop("example_weights")} if scoring else {}
        self._arguments, self._own = arguments, dict(arguments.own)
        self._along = {"along": self._own.pop("along")} if "along" in self._own else {}
        if "over" in self._own:
            self._own["over"] = flags.by_name("--over", self._own["over"])
        query_options.checked(self._own, dict(ChainMap(*map(dict, COMMAND_READERS.values()))))
        query_options.checked(self.query_flags, query_options.READERS)
        query_options.checked(self.fit_flags, fit_options.READERS)
        data = getattr(arguments, "data", [])
        self.query_files = [path for path in data if files.suffix(path) == ".query"]
        self.data = flags.sources([path for path in data if path not in self.query_files])
        for path in self.query_files:
            files.note_input(path)
        self.observations = [flags.observation(flag) for flag in getattr(arguments, "observe", [])]
        self.observations += [Intervention(flags.observation(flag)) for flag in getattr(arguments, "intervene", [])]
        if arguments.action == "compare":
            self._variants = flags.crossed("--set", flags.by_name("--set", arguments.set), whole=True)
        else:
            self._variants = [flags.constants(arguments.set)]
        self.model = _load(arguments, self._variants[0])
        # A saved model has had its commands carried out.
        saved = formats.format_of(arguments.model, arguments.model_format) == "fgm"
        self.commands = () if saved else self.model._program.commands
        fits = learning or any(command.verb in ("learn", "compare") for command in self.commands)
        for name in sorted(() if fits else self.fit_flags.keys() - self.query_flags.keys()):
            raise OptionError(f"`--{name}` is an option of fitting, and nothing is fitted", hint="`fgc learn` fits")
        self._folder = os.path.dirname(arguments.model)
        self._example: list[Any] = []
        self._load_options: Mapping[str, Any] = {}
        if arguments.action != "check":  # the model's own files are spared even by a command that does not read them
            for command in (command for command in self.commands if command.verb in _READING):
                paths = [path for name, path in self._paths(command).items() if name != "checkpoint"]
                _note_inputs([*self._sources(command), *paths])

    def posterior(self) -> Posterior:
        from fgc.integrated import posterior_of

        sources = (*self._example, *self.data, *self.observations)
        return posterior_of(self.model, sources, {**self._load_options, **self.reading})

    def carry_out(self, command: Command, sources: list[Any] | None = None) -> list[Outcome]:
        """A command that reads examples takes those sources in place of its own."""
        with self._blamed(command):
            match command.verb:
                case "load":
                    replaced = {name for source in self.data if isinstance(source, dict) for name in source}
                    self._example, self._load_options = self._sources(command, replaced), command.options
                    return []
                case "observe":
                    self._example.append(command.named)
                    return []
                case "intervene":
                    self._example.append(Intervention(command.named))
                    return []
                case "summary":
                    return self._summary(command, sources or self._sources(command))
                case "simulate" | "residuals" | "components":
                    options = self._options(command, self.query_flags)
                    target = [options.pop("target")] if "target" in options else []
                    call = getattr(self.model, command.verb)
                    return [Outcome(command, call(sources or self._sources(command), *target, **options))]
                case "learn" | "evaluate" | "sample_weights" | "compare":
                    return [getattr(self, command.verb)(command, sources or self._sources(command))]
            posterior = self.posterior()
            query = getattr(posterior, _METHODS.get(command.verb, command.verb))
            options = {**command.options, **self.query_flags, **(self._along if command.verb == "filter" else {})}
            result = query(*self._targets(command, posterior), **options)
            return [Outcome(command, result, posterior)]

    def _targets(self, command: Command, posterior: Posterior) -> Sequence[Any]:
        """The targets of a UAI query file. As in the competitions, a query that takes none passes the file over."""
        if not self.query_files or command.verb not in ("map", "marginals", "maxmarginals"):
            return command.arguments
        from fgc.runtime.formats import uai

        if command.arguments or self.query_files[1:]:
            raise OptionError(f"`{self.query_files[0]}` names the targets, and so no others may be given")
        variables = posterior._grounded().variables
        return variables.names(uai.read_query(self.query_files[0], variables.count, self.reading.get("encoding")))

    def prepare(self, verbs: tuple[str, ...] = PREPARING) -> None:
        for command in self.commands:
            if command.verb in verbs:
                self.carry_out(command)

    def learn(self, command: Command, sources: list[Any]) -> Outcome:
        options = {**command.options, **self.reading, **self._paths(command)}
        self.model = self.model.fit(sources, **options | self.fit_flags)
        if self.model.training and self.model.training.interrupted:
            raise FitInterrupted(Outcome(command, self.model))
        return Outcome(command, self.model)

    def evaluate(self, command: Command, sources: list[Any]) -> Outcome:
        options = {**command.options, **self.reading, **self._paths(command), **self.query_flags, **self._weighting}
        targets = options.pop("targets", [])
        targets = [targets] if isinstance(targets, str) else targets
        if options.get("example_weights") is not None:
            return Outcome(command, self.model.evaluate(sources, *targets, **options))
        from fgc.streaming import Decoding

        options.pop("example_weights", None)
        return Outcome(command, Decoding(self.model, sources, targets, False, options, False).evaluate())

    def _options(self, command: Command, general: Mapping[str, Any]) -> dict[str, Any]:
        """The options of a command that follows a fit. It passes over the flags that are meant for others."""
        given = {name: v for name, v in {**general, **self._own}.items() if name in COMMAND_READERS[command.verb]}
        return {**command.options, **self.reading, **self._paths(command), **given}

    def _summary(self, command: Command, sources: list[Any]) -> list[Outcome]:
        options, readers = self._options(command, self.query_flags) | self._weighting, COMMAND_READERS["summary"]
        more = {name: options.pop(name) for name in list(options) if name not in fit_options.SUMMARY_READERS}
        more = query_options.checked(more, readers)
        if "over" in more and "of" not in more:
            raise OptionError("`over` gives values to the names in `of`, and there is none")
        rows, found = flags.crossed("over", more.get("over", {}), whole=False), self.model.summary(sources, **options)
        results: list[tuple[str, Any]] = [("covariance", found.covariance)] if more.get("covariance") else []
        results += [
            ("of", found.of(text, {n: [row[n] for row in rows] for n in rows[0]})) for text in more.get("of", ())
        ]
        results += [("profile", found.profile(*more["profile"]))] if "profile" in more else []
        return [Outcome(command, found), *(Outcome(Command(verb), result) for verb, result in results)]

    def compare(self, command: Command, sources: list[Any]) -> Outcome:
        """Compares this model and any among the sources, loaded afresh under each combination of constants."""
        from fgc.comparison import compare

        options = self._options(command, self.fit_flags)
        own = {name: values for name, values in options.pop("set", {}).items() if name not in self._variants[0]}
        variants = [{**a, **b} for a in flags.crossed("set", own, whole=True) for b in self._variants]
        varying = [name for name in variants[0] if len({repr(each[name]) for each in variants}) > 1]
        others = [path for path in sources if isinstance(path, str) and files.suffix(path) in (".fg", ".fgm")]
        if not (sources := [source for source in sources if source not in others]):
            raise OptionError("there are no examples", hint="name the file that the models are to be fitted to")
        across, models = ", ".join(["model"] * (bool(others) or not varying) + varying), dict[Any, Any]()
        for other, consts in product([None, *others], variants):
            path = [os.path.relpath(other or self._arguments.model, self._folder or ".")] * (
                bool(others) or not varying
            )
            key = [*path, *(consts[name] for name in varying)]
            name = key[0] if len(key) == 1 and isinstance(key[0], int | float) else ", ".join(map(str, key))
            models[name] = _load(self._arguments, consts, other)
        found = replace(compare(models, sources, **options), _across=across)
        if self._arguments.action == "compare":  # for `-o`
            self.model = found.models[found.best]
        return Outcome(command, found)

    def sample_weights(self, command: Command, sources: list[Any]) -> Outcome:
        flags = {name: value for name, value in self.query_flags.items() if name in _SHARED} | self._draw_flags
        options = {**command.options, **self.reading, **self._paths(command), **flags}
        return Outcome(command, self.model.sample_weights(sources, **options))

    def _paths(self, command: Command) -> dict[str, str]:
        """The options that name a file, which is beside the model."""
        given = {name: command.options.get(name) for name in fit_options.PATHS}
        if is_column(given["example_weights"], self._folder):
            del given["example_weights"]
        return {name: os.path.join(self._folder, path) for name, path in given.items() if isinstance(path, str)}

    def _sources(self, command: Command, without: frozenset[str] | set[str] = frozenset()) -> list[Any]:
        def beside(path: str) -> str:
            plain = os.path.join(self._folder, path)
            return (
                os.path.join(glob.escape(self._folder), path)
                if glob.has_magic(path) and not os.path.exists(plain)
                else plain
            )

        named = {name: beside(path) for name, path in command.named.items() if name not in without}
        return [*map(beside, command.arguments), *[named] * bool(named)]

    @contextmanager
    def _blamed(self, command: Command) -> Iterator[None]:
        """An error that names no place gets the file's line, and is then no fault of the command line's."""
        try:
            yield
        except OptionError as error:
            if command.span is None or self.query_flags or self.fit_flags or self._own:
                raise
            raise ModelError(error.message, command.span, error.hint) from None
        except DataError as error:
            if error.span is None and error.file is None and not (self.data or self.observations):
                error.span = command.span
            raise
