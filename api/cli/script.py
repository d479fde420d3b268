"""Carrying out commands, those of a file and those of the command line."""

from __future__ import annotations

import argparse
import glob
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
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
from fgc.runtime.queries.interventions import Intervention

if TYPE_CHECKING:
    from fgc.model import Model
    from fgc.posterior import Posterior
    from fgc.variables import Variables

_METHODS = {"logz": "log_z", "maxmarginals": "max_marginals", "factor": "factor_marginals"}
_SHARED = ("seed", "threads", "memory", "device", "client")  # other options that both take are the queries' alone
NETWORKS = (".fg", ".uai", ".bif")  # the endings under which a model can be written as tables
GIVING = ("load", "observe", "intervene")
PREPARING = (*GIVING, "learn")
_READING = ("load", "learn", "evaluate", "summary", "sample_weights")


@dataclass(frozen=True)
class Outcome:
    """`result` is a query's result, an evaluation or, for `learn`, the fitted model."""

    command: Command
    result: Any
    variables: Variables | None = None  # of a query's example


class FitInterrupted(KeyboardInterrupt):
    """Ctrl-C, which a fit caught in order to return its best weights. No later command may run on those."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


def _load(arguments: argparse.Namespace) -> Model:
    encoding = arguments.model_encoding or arguments.encoding
    try:
        return load(arguments.model, flags.constants(arguments.set), encoding=encoding, format=arguments.model_format)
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
        learning, drawing = arguments.action == "learn", arguments.action == "sample_weights"
        self._draw_flags, given = (given, {}) if drawing else ({}, given)
        self.query_flags = {} if learning else {n: v for n, v in given.items() if n in query_options.READERS}
        self.fit_flags = {
            n: v for n, v in given.items() if n not in self.query_flags or (n in _SHARED and n in fit_options.READERS)
        }
        scoring = arguments.action in ("evaluate", "summary") and "example_weights" in given  # of their own files
        self._weighting = {"example_weights": self.fit_flags.pop("example_weights")} if scoring else {}
        self._counting = {"observations": rows} if (rows := getattr(arguments, "observations", None)) else {}
        query_options.checked(self._counting, fit_options.SUMMARY_READERS)
        query_options.checked(self.query_flags, query_options.READERS)
        query_options.checked(self.fit_flags, fit_options.READERS)
        data = getattr(arguments, "data", [])
        self.query_files = [path for path in data if files.suffix(path) == ".query"]
        self.data = flags.sources([path for path in data if path not in self.query_files])
        for path in self.query_files:
            files.note_input(path)
        self.observations = [flags.observation(flag) for flag in getattr(arguments, "observe", [])]
        self.observations += [Intervention(flags.observation(flag)) for flag in getattr(arguments, "intervene", [])]
        self.model = _load(arguments)
        # A saved model has had its commands carried out.
        saved = formats.format_of(arguments.model, arguments.model_format) == "fgm"
        self.commands = () if saved else self.model._program.commands
        fits = learning or any(command.verb == "learn" for command in self.commands)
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
        from fgc.posterior import Posterior

        sources = (*self._example, *self.data, *self.observations)
        return Posterior.of(self.model, sources, {**self._load_options, **self.reading})

    def carry_out(self, command: Command) -> Outcome | None:
        with self._blamed(command):
            match command.verb:
                case "load":
                    replaced = {name for source in self.data if isinstance(source, dict) for name in source}
                    self._example, self._load_options = self._sources(command, replaced), command.options
                    return None
                case "observe":
                    self._example.append(command.named)
                    return None
                case "intervene":
                    self._example.append(Intervention(command.named))
                    return None
                case "learn":
                    return self.learn(command, self._sources(command))
                case "evaluate":
                    return self.evaluate(command, self._sources(command))
                case "summary":
                    return self.summary(command, self._sources(command))
                case "sample_weights":
                    return self.sample_weights(command, self._sources(command))
            posterior = self.posterior()
            query = getattr(posterior, _METHODS.get(command.verb, command.verb))
            result = query(*self._targets(command, posterior), **{**command.options, **self.query_flags})
            return Outcome(command, result, posterior._variables)

    def _targets(self, command: Command, posterior: Posterior) -> Sequence[Any]:
        """Those of a UAI query file. As in the competitions, a query that takes none passes the file over."""
        if not self.query_files or command.verb not in ("map", "marginals", "maxmarginals"):
            return command.arguments
        from fgc.runtime.formats import uai

        if command.arguments or self.query_files[1:]:
            raise OptionError(f"`{self.query_files[0]}` names the targets, and so no others may be given")
        variables = posterior._variables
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

    def summary(self, command: Command, sources: list[Any]) -> Outcome:
        flags = {name: value for name, value in self.query_flags.items() if name in fit_options.SUMMARY_READERS}
        options = {
            **command.options,
            **self.reading,
            **self._paths(command),
            **flags,
            **self._weighting,
            **self._counting,
        }
        return Outcome(command, self.model.summary(sources, **options))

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
            if command.span is None or self.query_flags or self.fit_flags:
                raise
            raise ModelError(error.message, command.span, error.hint) from None
        except DataError as error:
            if error.span is None and error.file is None and not (self.data or self.observations):
                error.span = command.span
            raise
