"""How several sources combine.

Sources that share a name add examples. The groups so formed hold different names, and merge into the same examples:
by their ids where they have them, then by the stems of their files, and otherwise in order.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, combinations

import numpy as np

from fgc.base import limits
from fgc.base.arrays import Array, Integers, distinct, owners
from fgc.base.errors import DataError, LimitError, listing
from fgc.compiler.schema import Axis, Field, Schema
from fgc.runtime.data.cells import CellFault, Cells, Given, Place, chained, shown
from fgc.runtime.data.parts import SourcePart, added, checked, names_key
from fgc.runtime.data.scalars import id_codes


def overlapping(held: Iterable[Iterable[str]]) -> list[list[int]]:
    """Groups the sources that are linked by holding the same name. One that holds no name joins the first group."""
    groups: list[tuple[set[str], list[int]]] = []
    for source, names in enumerate(map(set, held)):
        linked = [group for group in groups if not (names and group[0] and names.isdisjoint(group[0]))]
        if not linked:
            groups.append((names, [source]))
            continue
        for other in linked[1:] if names else ():
            linked[0][0].update(other[0])
            linked[0][1].extend(other[1])
            groups.remove(other)
        linked[0][0].update(names)
        linked[0][1].append(source)
    return [sorted(sources) for _, sources in groups]


def groups_of(schema: Schema, parts: Sequence[SourcePart]) -> list[SourcePart]:
    """The parts, with those that share a name added."""
    parts = list(map(checked, parts))
    held = [[name for name in part.values if name in schema.fields] or list(part.values) for part in parts]
    return [added([parts[source] for source in sources]) for sources in overlapping(held)]


def combined(schema: Schema, parts: Sequence[SourcePart]) -> SourcePart:
    """One part that holds what all the sources do."""
    groups = groups_of(schema, parts)
    if len(groups) == 1:
        return groups[0]
    for first, second in combinations(groups, 2):
        check_undeclared_ids(first, second)
    lead = max(groups, key=lambda group: (group.stems is not None, group.count, group.ids is not None))
    values: dict[str, Given] = {}
    for group in groups:
        own = _aligned(schema, group, lead).values
        for size in schema.sizes:
            if names_key(size) in own and names_key(size) in values:
                own = joined(schema, own, size, values[names_key(size)])
            if size in own and size in values:
                _check_same(size, values[size], own[size])
        values = {**own, **values}
    return replace(lead, values=values, unused=[*chain.from_iterable(group.unused for group in groups)], spare=None)


def _check_same(size: str, first: Given, second: Given) -> None:
    if not np.array_equal(*_codes(first.cells, second.cells)):
        raise Place(second.where(0, 0).file).error(
            f"disagrees with {Place(first.where(0, 0).file)} on the size `{size}`"
        )


def _codes(first: Cells, second: Cells) -> tuple[Integers, Integers]:
    """An integer for each cell of either, equal where their spellings are."""
    codes = id_codes(chained([first, second]))
    return codes[: len(first)], codes[len(first) :]


def _aligned(schema: Schema, part: SourcePart, lead: SourcePart) -> SourcePart:
    """A part's examples in the order of the lead's. Data that is given once holds for every example that it fits."""
    if part is lead:
        return part
    is_data = not any(name in schema.fields and schema.fields[name].role != "data" for name in part.values)
    order = example_order(part, lead, repeat=is_data)
    if order is None and part.count == lead.count:
        return part
    if order is None and not (part.count == 1 and is_data):
        raise DataError(
            f"the sources hold different numbers of examples: {lead.count} of {_held(lead)}, "
            f"{part.count} of {_held(part)}",
            hint="sources that hold different names are merged, example by example",
        )
    order = np.zeros(lead.count, np.int64) if order is None else order
    cells = sum(np.diff(given.start)[order].sum() for given in part.values.values())
    if part.count < lead.count and cells > limits.CELLS:
        raise LimitError(f"{_held(part)} repeated for {lead.count} examples is more than {limits.CELLS} cells")
    return part.take(order)


def example_order(part: SourcePart, lead: SourcePart, *, repeat: bool = False) -> Integers | None:
    """For each of the lead's examples, the part's with the same stem and id; None if the two share neither.

    With `repeat`, an id that the part has once may stand for several of the lead's examples.
    """
    order = None
    if part.stems is not None and lead.stems is not None:
        check_paired((lead.stems, lead.place), (part.stems, part.place))
        order = _paired(np.array(part.stems), np.array(lead.stems))
    if part.ids is None or lead.ids is None:
        return order
    ids = part.ids if order is None else part.ids.take(order)
    by_id = _matched(ids, lead.ids, *_codes(ids.cells, lead.ids.cells), repeat)
    return by_id if order is None else order[by_id]


def position_order(names: Given, lead: Given) -> Integers:
    """For each of the lead's cells, that of `names` with the same name in the same example."""
    examples = np.concatenate([owners(names.start), owners(lead.start)])
    codes = distinct([examples, np.concatenate(_codes(names.cells, lead.cells))])[1]
    return _matched(names, lead, codes[: len(names.cells)], codes[len(names.cells) :], False)


def _paired(own: Array, wanted: Array) -> Integers:
    """The order that turns `own` into `wanted`. Equal keys keep theirs."""
    order = np.empty(len(wanted), np.int64)
    order[np.argsort(wanted, kind="stable")] = np.argsort(own, kind="stable")
    return order


def _matched(ids: Given, lead: Given, own: Integers, wanted: Integers, repeat: bool) -> Integers:
    kinds = int(max(own.max(initial=0), wanted.max(initial=0))) + 1
    has, needs = np.bincount(own, minlength=kinds), np.bincount(wanted, minlength=kinds)
    if repeat and has.max() == 1 and (has == (needs > 0)).all():
        return np.argsort(own)[np.cumsum(has)[wanted] - 1]
    for given, codes, surplus, other, found in (
        (ids, own, has > needs, lead, needs),
        (lead, wanted, needs > has, ids, has),
    ):
        if surplus.any():
            cell, file = int(surplus[codes].argmax()), other.where(0, 0).file or "the other source"
            lack = "occurs more often here than in" if found[codes[cell]] else "is not in"
            hint = "tables are joined by their ids, so each must list the same ones; a variable's cell may be empty"
            raise given.error(CellFault(cell, f"the id {shown(given.cells[cell])} {lack} {file}", hint))
    return _paired(own, wanted)


def axes_along(field: Field, size: str) -> list[int]:
    return [k for k, axis in enumerate(field.axes) if axis == Axis(size, count=size)]


def joined(schema: Schema, values: Mapping[str, Given], size: str, lead: Given) -> dict[str, Given]:
    """A source's values, with the positions of a size in the order of the lead's names for them."""
    result = dict(values)
    order = position_order(result.pop(names_key(size)), lead)
    moves = order - np.arange(len(order))
    for name in result.keys() & schema.fields if moves.any() else ():
        result[name] = _moved(result[name], axes_along(schema.fields[name], size), moves, lead.start)
    return result


def _moved(given: Given, axes: Sequence[int], moves: Integers, first: Integers) -> Given:
    """Position p of example e, on each of those axes, gets what was at `p + moves[first[e] + p]`."""
    start, example = given.start, owners(given.start)
    if not axes or (given.shapes[example][:, axes] != np.diff(first)[example, None]).any():
        return given  # a wrong length is reported with all the others
    source = np.arange(len(given.cells))
    local = source - start[example]
    for k in axes:
        stride = given.shapes[:, k + 1 :].prod(axis=1)[example]
        source += moves[first[example] + local // stride % given.shapes[example, k]] * stride

    def where(number: int, cell: int) -> Place:
        at = start[number] + cell
        return given.where(number, int(source[at] - start[number]) if at < start[number + 1] else cell)

    return Given(given.cells.take(source), given.shapes, where)


def check_undeclared_ids(first: SourcePart, second: SourcePart) -> None:
    """Tables that would merge row by row must not share a column of ids that says otherwise."""
    if first.spare is None or second.spare is None or (axis := first.spare.axis) != second.spare.axis:
        return
    by_name = axis is not None and all(names_key(axis.name) in part.values for part in (first, second))
    if by_name or (first.ids and second.ids):
        return
    for title in [title for title in first.unused[:100] if title in second.unused]:
        own, other = _codes(first.spare.cells(title), second.spare.cells(title))
        if len(own) != len(other) or (own == other).all():
            continue
        shuffled = np.array_equal(np.unique(own), np.sort(other))
        if shuffled or title.casefold() == "id":
            line = f'size {axis.name} from "{title}"' if axis and axis.sizes else f'group by "{title}"'
            raise Place(second.place(0).file).error(
                f"has its column {shown(title)} in another order than {first.place(0).file}"
                if shuffled
                else f"has other cells in its column {shown(title)} than {first.place(0).file}",
                "sort them alike" if axis and not axis.sizes else f"to join the tables by it, the model needs `{line}`",
            )


def check_paired(*globs: tuple[Sequence[str], Callable[[int], Place]]) -> None:
    """Each glob, given as its stems and their places, must have found the same stems."""
    counts = [Counter(stems) for stems, _ in globs]
    for (stems, place), own in zip(globs, counts, strict=True):
        for other in counts:
            for stem in own - other:
                raise Place(place(stems.index(stem)).file).error(
                    f"has no partner with the stem `{stem}`", "globs that hold different names pair their files by stem"
                )


def _held(part: SourcePart) -> str:
    return listing(f"`{name}`" for name in part.values)
