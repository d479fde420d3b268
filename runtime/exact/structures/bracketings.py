"""Binary trees of spans over n positions, by inside-outside (CKY), in O(n**3).

A span has a weight `on` in the tree and a weight `off` outside it. To divide the one by the other would fail where
`off` is zero or nearly so. So `tree[i, j]` includes the `off` of each other span that begins in it, but for those from
i that end past j:

    closed[i, j]  = tree[i, j] off[i, j + 1] ... off[i, n - 1]        a right child: no longer span begins at i
    open[i, j, k] = tree[i, k] off[i, k + 1] ... off[i, j - 1]        a left child of the span from i to j
    tree[i, j]    = on[i, j] (+) over i <= k < j of open[i, j, k] closed[k + 1, j],        tree[i, i] = on[i, i]
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from fgc.runtime.exact.structures.charts import KEPT, Chart
from fgc.runtime.exact.structures.structure import Charted


class Bracketings(Charted):
    """w[span, (off, on)], with the spans in the order of their first positions and then of their last."""

    def __init__(self, spans: int) -> None:
        self._n = n = int((2 * spans) ** 0.5)
        super().__init__(spans, 2, products=n**3 / 3, steps=2.5 * n**2, items=n**3 / 6 + 5 * n**2)

    @property
    def chart(self) -> Chart:
        return _inside(self._n)


@lru_cache(KEPT)
def _inside(n: int) -> Chart:
    chart, off, positions = Chart(n * (n + 1)), np.zeros((n, n), np.int64), np.arange(n)
    off[np.triu_indices(n)] = np.arange(0, n * (n + 1), 2)
    on, (tail, closed, split) = off + 1, chart.items(3, n, n)  # `closed` is kept at [j, i]
    tail[:, n - 1] = split[positions, positions] = chart.one
    for end in range(n - 2, -1, -1):
        chart.times(tail[: end + 1, end], tail[: end + 1, end + 1], off[: end + 1, end + 1])
    opened = chart.items(n, 0)
    for width in range(n):
        i, j = positions[: n - width], positions[width:]
        wider = chart.items(n - width, width + 1)  # open[i, j + 1], which ends with tree[i, j]
        if width:
            chart.dot(split[i, j], opened[i, 0], closed[j, i + 1], width)
            chart.times(wider[:-1, 0], opened[i[:-1], 0], off[i[:-1], j[:-1]], width)
        chart.times(wider[:, -1], split[i, j], on[i, j])
        chart.times(closed[j, i], wider[:, -1], tail[i, j])
        opened = wider
    return chart.finished()  # its last item is tree[0, n - 1]
