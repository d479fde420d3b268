"""Where results go: to standard output as text or JSON, to a file, and to a picture."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fgc.base import files
from fgc.base.errors import DataError, OptionError, listing
from fgc.cli.script import NETWORKS, FitInterrupted, Outcome
from fgc.model import Model
from fgc.results import Assignment, Estimate, Table, display
from fgc.results.labelled import ByVariable

_ARRAYS = (".npy", ".png", ".csv", ".tsv")
_UAI = {".pr": "logz", ".mar": "marginals", ".map": "map", ".mpe": "map", ".mmap": "map"}
_UNDRAWN = {"logz", "entropy", "expect", "evaluate"}
_TABULAR = ("marginals", "filter", "maxmarginals", "map", "sample", "joint", "factor")
_BESIDE = ("simulate", "residuals")  # whose results go beside the rows of their examples
_TABLES = ("summary", "covariance", "of", "profile", "components", "compare", "sample_weights")
_TAKES = {  # the commands whose results each kind of file can hold
    ".png": _TABULAR,
    ".npy": (*_TABULAR, *_BESIDE),
    **dict.fromkeys((".csv", ".tsv"), (*_TABULAR, *_TABLES, *_BESIDE)),
    ".npz": (*_TABULAR, "sample_weights", *_BESIDE),
    **dict.fromkeys((".parquet", ".jsonl"), _BESIDE),
    **{ending: (verb,) for ending, verb in _UAI.items()},
}


def writable(path: str | None) -> None:
    """Asked before the work, which may be long."""
    if path is not None and (os.path.isdir(path) or not os.path.isdir(os.path.dirname(path) or ".")):
        raise DataError(
            f"cannot be written: {'it is a' if os.path.isdir(path) else 'there is no such'} folder", file=path
        )


class Output:
    def __init__(self, arguments: argparse.Namespace, verbs: list[str]) -> None:
        """`verbs` are the commands to come."""
        self._json, self._path, self._plot = arguments.json, arguments.output, arguments.plot
        self._ending = files.suffix(self._path) if self._path else None
        self._outcomes: list[Outcome] = []
        self._titled, self._in_full = len(verbs) > 1, arguments.action in _BESIDE and not self._path
        writable(self._path)
        writable(self._plot)
        saved = (".fgm", *(NETWORKS if "learn" in verbs else ()))
        if self._ending not in (None, ".json", ".txt", *saved, *_TAKES):
            endings = listing(
                [".json", ".txt", *saved, *_ARRAYS, ".npz", ".parquet", ".jsonl", *map(str.upper, _UAI)], 20
            )
            raise OptionError(f"`{self._path}` does not end in a format that `-o` writes", hint=f"it writes {endings}")
        if self._ending in _TAKES and not set(verbs) & set(_TAKES[self._ending]):
            raise OptionError(
                f"a {self._ending} file holds the result of {listing(_TAKES[self._ending])}", hint="save it as .json"
            )
        if self._plot:
            from fgc import plots

            plots.check(self._plot)
            if not set(verbs) - _UNDRAWN:
                raise OptionError(f"the result of {listing(verbs)} has no picture", hint="leave out `--plot`")

    def add(self, *outcomes: Outcome) -> None:
        """Text is printed as it comes. Where standard output holds the examples' rows, the rest goes beside it."""
        for outcome in outcomes:
            if self._in_full and not self._json:
                sys.stdout.writelines(outcome.result._text())
                is_drawn = outcome.command.verb == "simulate"
                print(f"[{outcome.result.report}]" if is_drawn else outcome.result, file=sys.stderr)
            elif not self._json:
                self._print("\n" * bool(self._outcomes) + self._text(outcome))
            self._outcomes.append(outcome)

    def _print(self, text: str) -> None:
        """A reader that has left, as `head` does, stops no work whose result goes to a file."""
        try:
            print(text, flush=True)
        except BrokenPipeError:
            if not (self._path or self._plot):
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    @contextmanager
    def keeping_weights(self) -> Iterator[None]:
        """After Ctrl-C in a fit, its best weights are printed and saved all the same."""
        try:
            yield
        except FitInterrupted as interruption:
            self.add(interruption.outcome)
            if self._ending in (".fgm", *NETWORKS):
                self._save(interruption.outcome.result)
            raise

    def close(self, model: Model) -> None:
        if self._json:
            self._print(self._as_json())
        if self._ending in (".fgm", *NETWORKS):
            self._save(model)
        elif self._ending in _TAKES:
            last = [outcome for outcome in self._outcomes if outcome.command.verb in _TAKES[self._ending]][-1]
            if self._ending in _UAI:
                _write_uai(self._path, last)
            elif last.command.verb in _BESIDE:
                last.result.save(self._path)
            else:
                _write(self._path, last.result)
        elif self._ending:
            files.write_text(
                self._path,
                (self._as_json() if self._ending == ".json" else "\n\n".join(map(self._text, self._outcomes))) + "\n",
            )
        if self._plot:
            from fgc import plots

            drawn = [outcome.result._panels for outcome in self._outcomes if outcome.command.verb not in _UNDRAWN]
            plots.plot(drawn, self._plot)

    def _save(self, model: Model) -> None:
        if self._ending == ".fgm":
            return model.save(self._path)
        from fgc.cli import conversion

        return conversion.write(model.given(), self._path)

    def _text(self, outcome: Outcome) -> str:
        command, result = outcome.command, outcome.result
        text = f"{display.weights(result)}\n[{result.training}]" if isinstance(result, Model) else str(result)
        title = " ".join((command.span.text if command.span else command.verb).split())
        return f"> {title}\n{text}" if self._titled else text

    def _as_json(self) -> str:
        return json.dumps(
            [display.for_json({"command": o.command.verb, **_record(o.result)}) for o in self._outcomes],
            ensure_ascii=False,
        )


def _record(result: Any) -> dict[str, Any]:
    if isinstance(result, Model) and result.training:
        keyed = {name for name, weight in result._program.weights.items() if weight.text_axes}
        value = {
            name: [[*key, v] for key, v in result.ranked(name)] if name in keyed else result.weights[name]
            for name in result.weights
        }
        return {"value": value, "report": result.training and result.training.as_dict()}
    if isinstance(result, list):
        return {"value": result, "score": [found.score for found in result], "report": result[0].report.as_dict()}
    if isinstance(result, Estimate):
        return {**vars(result), "report": result.report.as_dict()}
    if isinstance(result, Table):
        return {
            "value": result.table,
            "axes": {name: list(axis) for name, axis in result.axes.items()},
            "report": result.report.as_dict(),
        }
    if isinstance(result, ByVariable):
        more = {"score": result.score} if isinstance(result, Assignment) else {}
        return {
            "value": result,
            **more,
            "labels": {name: result.labels(name) for name in result.discrete},
            "report": result.report.as_dict(),
        }
    return {"value": result.as_dict(), "report": result.report.as_dict()}


def _write_uai(path: str, outcome: Outcome) -> None:
    """Writes a UAI answer. Only an MMAP file says which variables it is about: the others hold all, in order."""
    from fgc.runtime.formats import uai

    ending, result = files.suffix(path), outcome.result
    if ending == ".pr":
        return uai.write_log_z(path, result.value)
    assert outcome.posterior
    variables = outcome.posterior._grounded().variables
    numbers = variables.numbers(variables.targets(list(result)))
    if ending != ".mmap" and len(numbers) < variables.count:
        hint = "leave out the targets" if ending == ".mar" else "the result for some is a .MMAP file"
        raise OptionError(f"a {ending.upper()} file holds every variable", hint=hint)
    if ending == ".mar":
        rows = [row for array in result.values() for row in array.reshape(-1, array.shape[-1])]
        return uai.write_marginals(path, [rows[at] for at in np.argsort(numbers)])
    states = np.concatenate([result.positions(name).ravel() for name in result])
    if ending == ".mmap":
        return uai.write_marginal_map(path, numbers, states)
    return uai.write_map(path, states[np.argsort(numbers)], ending[1:].upper())


def _write(path: str, result: Any) -> None:
    from fgc.runtime import data

    if (ending := files.suffix(path)) in (".csv", ".tsv"):
        return data.write_rows(path, *result.rows())
    arrays: dict[str, Any] = {"table": result.table} if isinstance(result, Table) else dict(result)
    if ending == ".npz":
        mixed = {name for name, array in arrays.items() if np.asarray(array).dtype == object}  # no pickle is written
        with files.replacing(path) as file:
            np.savez(file, **arrays | {name: arrays[name].astype(str) for name in mixed})
    elif len(arrays) == 1:
        data.write_array(path, next(iter(arrays.values())))
    else:
        raise OptionError(
            f"a {ending} file holds one array, and the result has {len(arrays)}", hint="save it as .npz or .json"
        )
    return None
