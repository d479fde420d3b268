"""Projective dependency trees with one root, by Eisner's chart, in O(n**3).

`right[i, j]` is word i with all its descendants to the right, which end at j; `left[i, j]` is the mirror image, headed
by j. `to_right[i, j]` and `to_left[i, j]` hold the arc between i and j, and all that lies under it.

    split[i, j]    = (+) over i <= k < j of right[i, k] left[k + 1, j]
    to_right[i, j] = split[i, j] arc(i -> j)                          to_left[i, j] = split[i, j] arc(j -> i)
    right[i, j]    = (+) over i < k <= j of to_right[i, k] right[k, j]
    left[i, j]     = (+) over i <= k < j of left[i, k] to_left[k, j]
    Z              = (+) over r of arc(root -> r) left[0, r] right[r, n - 1]

A sum reads two rows, so an item that is read by its end is kept at [j, i].
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from fgc.runtime.exact.structures.charts import KEPT, Chart
from fgc.runtime.exact.structures.structure import Charted


class ProjectiveTrees(Charted):
    """w[word, parent], where parent 0 is the root and p is word p - 1."""

    def __init__(self, n: int) -> None:
        super().__init__(n, n + 1, products=n**3 / 2, steps=3.5 * n**2, items=5 * n**2)

    @property
    def chart(self) -> Chart:
        return _eisner(self.rows)


@lru_cache(KEPT)
def _eisner(n: int) -> Chart:
    chart, arc, words = Chart(n * (n + 1)), np.arange(n * (n + 1)).reshape(n, n + 1), np.arange(n)
    right, left, split, linked = chart.items(4, n, n)  # `linked` is to_right at [i, j], and to_left at [j, i]
    chart.times(right[words, words], chart.one, chart.one)
    chart.times(left[words, words], chart.one, chart.one)
    for width in range(1, n):
        i, j = words[:-width], words[width:]
        chart.dot(split[i, j], right[i, i], left[j, i + 1], width)
        chart.times(linked[i, j], split[i, j], arc[j, i + 1])
        chart.times(linked[j, i], split[i, j], arc[i, j + 1])
        chart.dot(right[i, j], linked[i, i + 1], right[j, i + 1], width)
        chart.dot(left[i, j], left[i, i], linked[j, i], width)
        chart.times(right[j, i], right[i, j], chart.one)
        chart.times(left[j, i], left[i, j], chart.one)
    rooted = chart.items(n)
    chart.times(rooted, left[0], arc[:, 0])
    chart.dot(chart.items(1), rooted[0], right[n - 1, 0], n)
    return chart.finished()
