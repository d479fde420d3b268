"""Chunks in any scheme of tags, counted as the CoNLL-2000 script `conlleval` counts them.

In the marks of BIOES, a chunk begins at B or S, and at I or E unless the tag before is a B or I of the same type.
It ends where the next token is O or begins a chunk. A predicted chunk is right if a true one has its type
and both of its ends.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fgc.base.arrays import Integers, Reals
from fgc.compiler.tags import parsed


def are_tags(labels: Sequence[object]) -> bool:
    """Whether the labels mark chunks. Bare letters, or marks at the end, do only if B is among them with I or E."""
    found = [tag for tag in map(parsed, labels) if tag]
    marks = {mark for mark, _ in found}
    usual = any(str(label).startswith(("B-", "I-", "B_", "I_", "S-", "U-", "E-")) for label in labels)
    paired = "B" in marks and ("E" in marks or "I" in labels or any(mark == "I" and kind for mark, kind in found))
    return len(found) == len(labels) and (usual or paired)


def strays(labels: Sequence[object]) -> list[object]:
    """The labels that are no tags, where most are."""
    tags = [label for label in labels if parsed(label)]
    return [label for label in labels if not parsed(label)] if 2 * len(tags) >= len(labels) and are_tags(tags) else []


def counts(
    tags: Sequence[str], truth: Integers, guess: Integers, start: Integers, weights: Reals
) -> dict[str, tuple[float, float, float]]:
    """(correct, predicted, true) by type, for positions among the tags. A token with no truth is O in both.

    A chunk counts as much as its example's weight.
    """
    found = [parsed(tag) or ("O", "") for tag in [*tags, "O"]]
    types = sorted({name for mark, name in found if mark != "O"})
    prefix = np.array([mark for mark, _ in found])
    kind = np.array([-1 if mark == "O" else types.index(name) for mark, name in found])

    def chunks(positions: Integers) -> Integers:
        """[tokens, 2]: at a chunk's first token, its type and last token; elsewhere -1."""
        own, continued = kind[positions], np.zeros(len(positions) + 1, bool)
        opened, follows = np.isin(prefix, ("B", "I"))[positions], np.isin(prefix, ("I", "E"))[positions]
        continued[1:-1] = opened[:-1] & follows[1:] & (own[:-1] == own[1:])
        continued[start] = False
        firsts, found = (own >= 0) & ~continued[:-1], np.full((len(own), 2), -1)
        found[firsts] = np.stack([own[firsts], np.flatnonzero((own >= 0) & ~continued[1:])], axis=1)
        return found

    true, predicted = chunks(np.maximum(truth, -1)), chunks(np.where(truth < 0, -1, guess))
    tallies = (np.where((true == predicted).all(axis=1), true[:, 0], -1), predicted[:, 0], true[:, 0])
    each = weights.repeat(np.diff(start))
    table = np.stack([np.bincount(kinds + 1, each, len(types) + 1)[1:] for kinds in tallies], axis=1)
    return {name: (a, b, c) for name, (a, b, c) in zip(types, table.tolist(), strict=True) if b or c}
