"""Pictures of results, weights and factor graphs, chosen by shape."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fgc.base import files
from fgc.base.errors import OptionError, listing
from fgc.base.extras import optional

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from fgc.model import Model
    from fgc.posterior import Posterior

_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_MOST_NODES = 80  # variables of a ground graph that can still be read


def check(path: files.PathLike | None) -> None:
    optional("matplotlib", "plot")
    if path is not None and os.path.splitext(path)[1].lower() not in _FORMATS:
        raise OptionError(f"`{os.fspath(path)}` does not end in a picture's format", hint=f"use {listing(_FORMATS)}")


def plot(subjects: Sequence[Any], path: files.PathLike | None = None) -> Figure:
    """The last of the results and models that has anything to draw."""
    check(path)
    from fgc.plots import canvas, shapes

    panels = next(filter(None, map(shapes.panels, reversed(subjects))), None)
    if not panels:
        raise OptionError(
            "there is nothing to plot", hint="marginals, assignments, samples, tables and weights have pictures"
        )
    return canvas.figure(panels, path)


def draw(subject: Model | Posterior, path: files.PathLike | None = None) -> Figure | None:
    """The ground factor graph of a small posterior, or else the graph of templates. DOT needs no extra."""
    from fgc.plots import graphs
    from fgc.posterior import Posterior

    if isinstance(subject, Posterior) and (
        subject._ground.graph.variables > _MOST_NODES or subject._ground.graph.factors > 4 * _MOST_NODES
    ):
        subject = subject.model
    if path is not None and files.suffix(path) in (".dot", ".gv"):
        files.write_text(path, graphs.dot(subject.graph()))
        return None
    check(path)
    from fgc.plots import canvas

    return canvas.figure([graphs.panel(subject.graph())], path)
