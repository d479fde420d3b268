"""What one query does with a stage: it may pull a gradient back through it, and carry a tangent beside it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fgc.compiler.emit import stages
from fgc.compiler.emit.loops import LoopPrinter
from fgc.compiler.emit.stages import Stage
from fgc.compiler.ir import Node
from fgc.compiler.ir.derivatives import is_flat
from fgc.compiler.schedule.placing import Score


class Passes:
    """A *level* is a list of stages, of which the last reads the others."""

    def __init__(self, printer: LoopPrinter, query: str) -> None:
        self.printer, self._counts, self._entropy = printer, query == "counts", query == "entropy"
        self.tangent, self.pulls = query in ("curvature", "entropy"), query in ("gradient", "counts", "curvature")
        self.goes_back = self.pulls or query in ("marginals", "max_marginals")  # by the backward pass

    def twins(self, some: Sequence[Stage]) -> Iterator[Stage]:
        """Each stage, and any tangent. That of the entropy is along the scores themselves, which gives their mean."""
        for stage in some:
            yield stage
            if self.tangent and stage.arrays.gradient and not (self._entropy and stage.is_part):
                yield stage.tangent(itself=self._entropy)

    def pulled(self, stage: Stage) -> list[Score]:
        scores = [s for score in stage.scores for s in stages.counted(stage, score)] if self._counts else stage.scores
        return [score for score in scores if self.pulls and not is_flat(score.value)]

    def wants_beliefs(self, stage: Stage) -> bool:
        return self.tangent or bool(self.pulled(stage))

    def open(self, some: Sequence[Stage]) -> None:
        """Fills stages that have no rows, and clears their gradients."""
        for stage in self.twins(some):
            self.printer.allocate(stage.arrays.values, stage.room)
            stages.fill(self.printer, stage)
        self.clear_gradients(some)

    def clear_gradients(self, some: Sequence[Stage]) -> None:
        for stage in self.twins([each for each in some if each.arrays.gradient]) if self.pulls else ():
            stages.clear(self.printer, stage, self.printer.allocate(stage.arrays.gradient, stage.room))

    def close(self, some: Sequence[Stage]) -> None:
        for stage in self.twins(some):
            stages.pull(self.printer, stage, self.pulled(stage))

    def fill(self, level: Sequence[Stage], *, last_has_room: bool = False) -> None:
        for stage in self.twins(level):
            if stage.arrays.values != stage.arrays.gradient or not last_has_room:
                self.printer.allocate(stage.arrays.values, stage.room)
            stages.fill(self.printer, stage)

    def restore(self, level: Sequence[Stage]) -> None:
        """Fills again, on a scan's way back, the stages whose values the pull reads."""
        self.fill([stage for stage in level if stage.is_part and self.pulls])

    def pull(self, level: Sequence[Stage], belief: Node | None = None) -> None:
        """Pulls the gradient from the last stage's beliefs back through the others."""
        *earlier, last = level
        self.clear_gradients(earlier)
        for stage in self.twins([last]):
            stages.pull(self.printer, stage, self.pulled(stage), belief)
        self.close(earlier[::-1])
