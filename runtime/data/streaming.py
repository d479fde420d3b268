"""Corpora that do not fit in memory: shards that can be read apart, and batches of bounded size."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fgc.base import files, limits
from fgc.base.errors import DataError, OptionError
from fgc.compiler.batch import Batch
from fgc.compiler.schema import Domains, Schema
from fgc.runtime.core.reading import ReadOptions
from fgc.runtime.data import frames
from fgc.runtime.data.cells import Place
from fgc.runtime.data.columns import pa
from fgc.runtime.data.delimited import NO_CELLS, OPEN_QUOTE
from fgc.runtime.data.fasta import SEQUENCES
from fgc.runtime.data.grouping import comes_back
from fgc.runtime.data.layout import check_footer, sums
from fgc.runtime.data.merging import check_paired, overlapping
from fgc.runtime.data.parts import SourcePart, added, checked
from fgc.runtime.data.records import meanings
from fgc.runtime.data.scalars import text as spelt
from fgc.runtime.data.sources import (
    LINE_FORMATS,
    NO_DOMAINS,
    Excerpt,
    Reader,
    is_path,
    listed,
    matches,
    named_files,
    not_empty,
    stem,
    within_memory,
)

BLOCK = 2**20  # bytes of a file that are read at a time


class Shard(NamedTuple):
    """The arguments of `read` for some of the examples."""

    sources: Any
    named: Mapping[str, Any]


def shards(
    schema: Schema, sources: Any, named: Mapping[str, Any] = {}, *, most: int | None = None, **options: Any
) -> list[Shard]:
    """Splits the sources so that reading the shards in turn gives the same examples in the same order.

    A shard is a file, a mapping or a frame, or the files that share a stem; with `most`, neighbours are put together
    until there are no more shards than that. Sources that merge in any other way stay together as one shard.
    """
    if isinstance(sources, Batch):
        runs = _runs(sources.count, most or 1)
        return [Shard(sources.take(np.arange(run.start, run.stop)), {}) for run in runs]
    reader = Reader(schema, ReadOptions.of(**options))
    sources, named = _normal(reader, sources, named)
    found = [matches(source) if is_path(source) else None for source in sources]
    firsts = [paths[0] if paths else source for source, paths in zip(sources, found, strict=True)]
    if not named and _hold_the_same(reader, firsts):
        units = [unit for source, paths in zip(sources, found, strict=True) for unit in paths or [source]]
        return [Shard(units[run], {}) for run in _runs(len(units), most)] or [Shard([], {})]
    for key, value in named.items():
        paths = named_files(reader.fields[meanings(schema, reader.fields, key)[0]], value)
        found.append(matches(paths[0]) if len(paths) == 1 else None)
    if not all(found) or not _hold_different(reader, firsts, named):
        return [Shard(sources, named)]
    globs = _paired([paths for paths in found if paths])
    return [
        Shard(
            [path for paths in globs[: len(sources)] for path in paths[run]],
            {key: [Path(path) for path in paths[run]] for key, paths in zip(named, globs[len(sources) :], strict=True)},
        )
        for run in _runs(len(globs[0]), most)
    ]


def _normal(reader: Reader, sources: Any, named: Mapping[str, Any]) -> Shard:
    """A shard with a list of sources.

    Mappings at its end that only name files, each for another name, become `named`.
    """
    sources, fields = listed(sources), reader.fields
    rest, lifted = len(sources), dict(named)
    while rest and isinstance(last := sources[rest - 1], Mapping):
        if not last or not all(key in fields and named_files(fields[key], value) for key, value in last.items()):
            break
        if not lifted.keys().isdisjoint(last):
            return Shard(sources, named)
        rest, lifted = rest - 1, {**last, **lifted}
    return Shard(sources[:rest], lifted)


def _runs(count: int, most: int | None) -> list[slice]:
    pieces = min(count, most or count)
    return [slice(count * k // pieces, count * (k + 1) // pieces) for k in range(pieces)]


def _paired(globs: Sequence[list[str]]) -> list[list[str]]:
    """Each glob's files in the order in which their stems come in the first."""
    stems = [list(map(stem, paths)) for paths in globs]
    check_paired(*zip(stems, (partial(_file_at, paths) for paths in globs), strict=True))
    rank = np.argsort(np.argsort(stems[0], kind="stable"))
    return [[paths[k] for k in np.argsort(own, kind="stable")[rank]] for own, paths in zip(stems, globs, strict=True)]


def _file_at(paths: Sequence[str], index: int) -> Place:
    return Place(paths[index])


def _held(reader: Reader, source: Any) -> set[str]:
    """The names that a source holds; of a file, no more is read than is needed to tell."""
    if isinstance(source, Mapping):
        return {key for key in source if key in reader.schema.fields}
    with closing(_parts(reader, Shard([source], {}))) as parts:
        return {name for name in next(parts).values if name in reader.schema.fields}


def _hold_the_same(reader: Reader, sources: Sequence[Any]) -> bool:
    if len(sources) < 2:
        return True
    if all(isinstance(source, Mapping) for source in sources):
        data = {name for name, field in reader.schema.fields.items() if field.role == "data"}
        return all(data <= source.keys() for source in sources)
    return len(overlapping(_held(reader, source) for source in sources)) == 1


def _hold_different(reader: Reader, sources: Sequence[Any], named: Mapping[str, Any]) -> bool:
    held = [*(_held(reader, source) for source in sources), *({key} for key in named)]
    return len(overlapping(held)) == len(held)


def stream(
    schema: Schema,
    sources: Any,
    named: Mapping[str, Any] = {},
    *,
    examples: int = 1024,
    domains: Domains = NO_DOMAINS,
    grow: bool = False,
    sizes: Mapping[str, int] = {},
    **options: Any,
) -> Iterator[Batch]:
    """What `read` would give, in batches of `examples` examples, of which the last may have fewer.

    A file of lines or of Parquet is read a block at a time, and any other shard whole. With `grow`, each batch's
    domains hold the labels found so far.
    """
    if examples < 1:
        raise OptionError(f"a batch must hold at least one example, not {examples}")
    if isinstance(sources, Batch):
        for begin in range(0, sources.count, examples):
            yield sources.take(np.arange(begin, min(begin + examples, sources.count)))
        return
    reader = Reader(schema, ReadOptions.of(**options))
    sources, named = _normal(reader, sources, named)
    most = None if named or any(map(is_path, sources)) else -(-len(sources) // examples)
    with within_memory():
        parts = (
            part for shard in shards(schema, sources, named, most=most, **options) for part in _parts(reader, shard)
        )
        for part in _regrouped(parts, examples):
            batch = reader.batch(part, domains, grow, sizes)
            domains = batch.domains
            yield batch


def _regrouped(parts: Iterator[SourcePart], examples: int) -> Iterator[SourcePart]:
    waiting: list[SourcePart] = []
    room = examples
    for part in parts:
        begin = 0
        while begin < part.count:
            end = min(begin + room, part.count)
            waiting.append(part if end - begin == part.count else part.take(np.arange(begin, end)))
            room, begin = room - (end - begin), end
            if not room:
                yield added(waiting)
                waiting, room = [], examples
    if waiting:
        yield added(waiting)


def _parts(reader: Reader, shard: Shard) -> Generator[SourcePart, None, None]:
    """A shard's examples: block by block if it is one file that can be read so, and otherwise all at once."""
    paths: list[tuple[str | None, Any]] = [(None, source) for source in shard.sources]
    paths += [
        (key, value[0] if isinstance(value, list) and len(value) == 1 else value) for key, value in shard.named.items()
    ]
    name, path = paths[0] if len(paths) == 1 else (None, "")
    if _has_blocks(reader, path, name):
        yield from (excerpt.part for excerpt in excerpts(reader, os.fspath(path), name))
    else:
        yield reader.part(*shard)


def _has_blocks(reader: Reader, path: Any, name: str | None = None) -> bool:
    formats = SEQUENCES if name in reader.fields else () if name else (*LINE_FORMATS, "parquet")
    in_order = is_path(path) and not reader.options.regroup
    return in_order and reader.format(os.fspath(path)) in formats and matches(path) is None


def files_in_turn(reader: Reader, sources: Any) -> list[str]:
    """The files, if the sources are nothing but files that add examples and can be read in blocks; or else none."""
    given = [sources] if is_path(sources) else sources if isinstance(sources, list | tuple) else []
    if not all(map(is_path, given)):
        return []
    each = [matches(path) or [os.fspath(path)] for path in given]
    found = [*chain.from_iterable(each)]
    in_blocks = all(_has_blocks(reader, file) for file in found)
    return found if in_blocks and _hold_the_same(reader, [paths[0] for paths in each]) else []


def stretches(schema: Schema, sources: Any, **options: Any) -> Iterator[Any]:
    """Sources that hold these sources' examples in turn: a block of the files at a time, or else all at once."""
    reader = Reader(schema, ReadOptions.of(**options))
    found, waiting, cells = files_in_turn(reader, sources), [], 0
    with within_memory():
        for excerpt in chain.from_iterable(excerpts(reader, file) for file in found):
            waiting.append(excerpt)
            cells += sum(len(given.cells) for given in excerpt.part.values.values())
            if not excerpt.is_last or 8 * cells >= BLOCK:  # small files go together
                yield waiting
                waiting, cells = [], 0
    if waiting or not found:
        yield waiting or sources


def excerpts(reader: Reader, file: str, name: str | None = None) -> Generator[Excerpt, None, None]:
    """A file's examples, a block at a time. What no block shows alone is checked here."""
    blocks = _parquet_blocks(reader, file) if reader.format(file) == "parquet" else _text_blocks(reader, file, name)
    first_id: str | None = None  # a table that is sorted by time comes back to it, if in a later block
    before = Counter[tuple[str, int]]()
    for excerpt in blocks:
        if layout := (part := excerpt.part).layout:
            if part.ids and layout.along:
                if first_id is not None and first_id in map(spelt, part.ids.cells.values):
                    if part.count == len(layout.table.rows):  # every row would be an example
                        raise Place(file).error(*comes_back(first_id))
                    Place(file).warn(*comes_back(first_id))
                first_id = first_id or spelt(part.ids.cells[0])
            if excerpt.is_last:
                check_footer(reader.fields, layout.table, layout.by_row, before)
            elif layout.table.delimiter:
                before.update(sums(reader.fields, layout.by_row, slice(len(layout.table.rows))))
        yield excerpt


def _finished(part: SourcePart) -> SourcePart:
    """The part without its last example, which may go on in the next block."""
    layout = part.layout
    if layout is not None:
        layout = replace(layout, table=layout.table.take(slice(layout.start[-2])), start=layout.start[:-1])
    return replace(part.take(np.arange(part.count - 1)), layout=layout)


def _parquet_blocks(reader: Reader, file: str) -> Iterator[Excerpt]:
    """The rows of a block's last example are read again with the next block."""
    pieces, before, wanted = list[Any](), 0, 0
    for piece in frames.parquet_batches(file):
        held = sum(each.nbytes for each in pieces)
        if held > max(limits.EXPANDED_BYTES, os.path.getsize(file)):
            raise files.too_large(f"one example of {file}", "split it")
        if held > wanted:
            frame, wanted = pa.concat_tables(pieces), 2 * held  # doubling keeps the work linear
            part = reader.table_part(frames.frame_table(frame, file, before))
            if part.layout and part.count > 1:
                done = int(part.layout.start[-2])
                pieces, before, wanted = [frame.slice(done)], before + done, 0
                yield Excerpt(file, _finished(part), is_last=False)
        pieces.append(piece)
    table = frames.frame_table(pa.concat_tables(pieces), file, before) if pieces else frames.parquet_table(file)
    yield Excerpt(file, checked(reader.table_part(table)))


def _text_blocks(reader: Reader, file: str, name: str | None) -> Iterator[Excerpt]:
    """The lines of a block's last example are read again with the next block.

    So are the lines before the file's first example, which hold a table's header.
    """
    head: list[str] | None = None
    pieces: list[str] = []
    skipped = held = wanted = 0
    for piece in files.read_pieces(file, reader.options.encoding, BLOCK):
        pieces.append(piece)
        held += len(piece)
        if held > limits.EXPANDED_BYTES and files.is_packed(file):
            raise files.too_large(f"one example of {file}", "unpack it first")
        if held < max(wanted, BLOCK // 2):
            continue
        text = "".join(pieces)
        lines, _, rest = text.rpartition("\n")
        wanted, pieces = 2 * held, [text]  # unless this block ends an example: doubling keeps the work linear
        try:
            part = reader.text_part(lines + "\n", file, name, skipped) if lines.strip() else None
        except DataError as error:
            if error.message not in (OPEN_QUOTE, NO_CELLS):
                raise
            continue  # the block may end inside a quoted cell, or among the first comments
        if part is not None and part.count > 1:
            first, last = (int(part.place(example).row or 0) - 1 - skipped for example in (0, part.count - 1))
            each, again = lines.split("\n"), len(head or ())
            yield Excerpt(file, _finished(part), each[again:last], skipped + again + 1, is_last=False)
            if head is None:  # what the first block shows holds for the file
                head = each[:first]
                reader = replace(reader, options=replace(reader.options, header=reader.has_header(lines, file)))
            pieces, skipped = ["\n".join([*head, *each[last:], rest])], skipped + last - len(head)
            held, wanted = len(pieces[0]), 0
    text, again = not_empty("".join(pieces), file), len(head or ())
    part = checked(reader.text_part(text, file, name, skipped))
    yield Excerpt(file, part, text.split("\n")[again:], skipped + again + 1)
