"""One function for each word after `fgc`."""

from __future__ import annotations

import json
import re
import sys
from argparse import Namespace
from dataclasses import replace

from fgc.base import cache as kernel_cache
from fgc.base import files
from fgc.base.errors import OptionError, listing, nearest
from fgc.cli import flags
from fgc.cli.script import GIVING, NETWORKS, PREPARING, Script
from fgc.compiler.checker.commands import QUERIES
from fgc.compiler.ir.program import Command
from fgc.runtime.core.reading import READERS as READ_OPTIONS
from fgc.runtime.predictive.options import COMMAND_READERS

_TARGET = re.compile(r"""(?:[^\s,\[]|\s*\[(?:"[^"]*"|[^\]])*\]?)+""")  # commas may part them, as in a .fg file


def check(arguments: Namespace) -> None:
    Script(arguments).model.code()
    if arguments.json:
        print("[]")


def run(arguments: Namespace) -> None:
    script = Script(arguments)
    silent = all(command.verb in GIVING for command in script.commands)
    _carry_out(script, arguments, [*script.commands, *[Command("marginals")] * silent])


def query(arguments: Namespace) -> None:
    kind, words = _kind(arguments.kind), " ".join(arguments.targets)
    targets = (words,) * bool(words) if kind == "expect" else tuple(_TARGET.findall(words))
    wanted = {"top": "a count", "expect": "an expression", "factor": "a factor's name", "joint": "targets"}.get(kind)
    most = 0 if kind in ("logz", "entropy") else 1 if kind in ("top", "sample", "factor") else len(targets)
    if (wanted and not targets) or len(targets) > most:
        raise OptionError(f"the query `{kind}` takes {wanted or ('a count' if most else 'no target')}")
    script = Script(arguments)
    if kind != "expect" and all(word in script.model._program.schema.fields for word in arguments.targets):
        targets = tuple(arguments.targets)  # a network's names may hold spaces and commas
    _carry_out(script, arguments, [Command(kind, arguments=targets)], prepared=True)


def _kind(word: str) -> str:
    kind = word.lower().replace("_", "").replace("-", "")
    if kind not in QUERIES:
        raise OptionError(
            f"`{word}` is not a query", hint=nearest(word, QUERIES) or f"the queries are {listing(QUERIES, 20)}"
        )
    return kind


def _carry_out(script: Script, arguments: Namespace, commands: list[Command], *, prepared: bool = False) -> None:
    from fgc.cli.output import Output

    output = Output(arguments, [command.verb for command in commands if command.verb not in GIVING])
    with output.keeping_weights():
        if prepared:
            script.prepare()
        for command in commands:
            output.add(*script.carry_out(command))
    output.close(script.model)


def learn(arguments: Namespace) -> None:
    from fgc.cli.output import Output

    script, sources = Script(arguments), _files(arguments)
    if not sources:
        own = [command for command in script.commands if command.verb == "learn"]
        if not own:
            raise OptionError("there is nothing to learn from", hint="name a file of examples")
        return _carry_out(script, arguments, own)
    output = Output(arguments, ["learn"])
    if arguments.output and files.suffix(arguments.output) in NETWORKS:
        script.model.given()  # a model that needs data has no tables to write, and the fit may be long
    with output.keeping_weights():
        output.add(script.learn(Command("learn"), sources))
    return output.close(script.model)


def evaluate(arguments: Namespace) -> None:
    from fgc.cli.output import Output

    script, output = Script(arguments), Output(arguments, ["evaluate"])
    script.prepare(("learn",))
    output.add(script.evaluate(Command("evaluate", options={"targets": arguments.target}), _files(arguments)))
    output.close(script.model)


def summary(arguments: Namespace) -> None:
    _on_examples(arguments, "summary", after=("learn",))


def simulate(arguments: Namespace) -> None:
    _on_examples(arguments, arguments.action, after=("learn",))


residuals = components = simulate


def compare(arguments: Namespace) -> None:
    _on_examples(arguments, "compare", after=())


def sample_weights(arguments: Namespace) -> None:
    _on_examples(arguments, "sample_weights", after=())


def _on_examples(arguments: Namespace, verb: str, after: tuple[str, ...]) -> None:
    """Runs a command on the files that are named.

    Without any, it takes those of the model's own such command, or else of its last `learn`.
    """
    from fgc.cli.output import Output

    script, output, sources = Script(arguments), Output(arguments, [verb]), _files(arguments)
    own = [command for kind in ("learn", verb) for command in script.commands if command.verb == kind]
    if not (sources or own):
        raise OptionError("there are no examples", hint="name the file that the weights are to be fitted to")
    script.prepare(after)
    command = Command(verb) if sources else own[-1]
    if command.verb != verb:
        kept = [*READ_OPTIONS, *["example_weights"] * (verb in ("summary", "sample_weights"))]
        kept += COMMAND_READERS[verb] if verb == "compare" else ()
        command = replace(command, verb=verb, options={n: v for n, v in command.options.items() if n in kept})
    output.add(*script.carry_out(command, sources))
    output.close(script.model)


def _files(arguments: Namespace) -> list[object]:
    if arguments.observe or arguments.intervene:
        raise OptionError(f"`fgc {arguments.action}` reads its evidence from its files, and takes no `--observe`")
    return flags.sources([*arguments.files, *arguments.data])


def predict(arguments: Namespace) -> None:
    """Standard output holds the predictions or, with `-o` or `--json`, the accuracy, which otherwise goes beside it."""
    from fgc.cli.output import writable
    from fgc.evaluation import combined
    from fgc.results import display
    from fgc.runtime import data
    from fgc.streaming import Decoding

    script, sources = Script(arguments), _files(arguments)
    writable(arguments.output)
    if arguments.plot:
        raise OptionError("`fgc predict` draws nothing", hint="`fgc query MODEL map --data FILE --plot ...` draws one")
    script.prepare(("learn",))
    schema, options = script.model._program.schema, {**script.reading, **script.query_flags}
    whole = arguments.json or not data.can_append(schema, sources, arguments.output, **script.reading)
    decoding = Decoding(script.model, sources, arguments.target, arguments.keep, options, whole)
    stretches = decoding.predictions()
    if arguments.json:
        [(targets, assignments)] = [(list(read.hidden), read.predict(own)) for _, read, own in decoding.blocks()]
        stretches = iter([(sources, data.by_target(schema, assignments, targets))])
    if arguments.output:
        data.write_predictions(schema, stretches, arguments.output, **script.reading)
    elif not arguments.json:
        sys.stdout.writelines(data.prediction_text(schema, stretches, **script.reading))
    evaluation = decoding.evaluation
    if arguments.json:
        value = [{name: assignment[name] for name in targets} for assignment in assignments]
        report = combined(assignment.report for assignment in assignments)
        records = [{"command": "predict", "value": value, "report": report.as_dict()}]
        if evaluation:
            records.append(
                {"command": "evaluate", "value": evaluation.as_dict(), "report": evaluation.report.as_dict()}
            )
        print(json.dumps(display.for_json(records), ensure_ascii=False))
    elif evaluation:
        print(evaluation, file=sys.stdout if arguments.output else sys.stderr)


def explain(arguments: Namespace) -> None:
    from fgc.results import display

    if arguments.plot:
        raise OptionError("`fgc explain` has no result to plot", hint="`--draw FILE` draws the factor graph")
    endings = (".json",) if arguments.json else (".txt", ".py")
    if arguments.output and files.suffix(arguments.output) not in endings:
        raise OptionError(f"`{arguments.output}` does not end in {' or '.join(endings)}", hint="`--json` writes JSON")
    script = Script(arguments)
    program, queries = script.model._program, [command for command in script.commands if command.verb in QUERIES]
    first = Command(_kind(arguments.kind)) if arguments.kind else (queries or [Command("marginals")])[0]
    kind = "marginal_map" if first.verb == "map" and (first.arguments or script.query_files) else first.verb
    given = script.data or script.observations or any(command.verb in GIVING for command in script.commands)
    lacks_data = not given and (
        program.schema.sizes.keys() - script.model._parameters.sizes.keys()
        or any(f.role == "data" for f in program.schema.fields.values())
    )
    text, value = display.summary(program), dict[str, object]()
    posterior = None
    if lacks_data:
        text += "\nthe plan depends on an example: give one with --data, --observe or --set"
    else:
        # Weights change no structure, so they are learned only where a domain waits for its labels.
        script.prepare(PREPARING if any(axis.open for axis in program.axes.values()) else GIVING)
        posterior = script.posterior()
        options = {name: value for name, value in first.options.items() if name != "along"}
        plan = posterior.plan(kind, **{**options, **script.query_flags})
        sizes = ", ".join(f"{name} = {size:,}" for name, size in posterior._example.sizes.items())
        text += f"\n{sizes}" * bool(sizes) + f"\n{plan}"
        value = {
            name: getattr(plan, name)
            for name in ("query", "method", "reason", "width", "variables", "factors", "costs")
        }
    if arguments.code:
        value["code"] = code = (posterior and plan.code) or script.model.code()
        text = "".join(f"# {line}\n" for line in text.splitlines()) + code.rstrip()
    if arguments.draw:
        (posterior or script.model).draw(arguments.draw)
    if arguments.json:
        text = json.dumps([{"command": "explain", "value": display.for_json(value), "report": {}}])
    if arguments.output:
        files.write_text(arguments.output, text + "\n")
    else:
        print(text)


def convert(arguments: Namespace) -> None:
    from fgc.cli import conversion

    conversion.convert(Script(arguments), arguments.output)


def cache(arguments: Namespace) -> None:
    if arguments.clear:
        kernel_cache.trim(0)
    used, most = kernel_cache.size() / 2**20, kernel_cache.MOST_BYTES >> 20
    print(f"{kernel_cache.folder()}: {used:.1f} MB of at most {most} MB")
