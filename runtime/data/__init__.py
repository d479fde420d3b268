"""Examples from files, frames and mappings, as the batches that the compiler grounds; and results as files.

A source becomes a `Part`: each name's cells as they were given, with their shapes and places. Parts are added and
merged, the sizes are solved from the shapes, and only then are the cells converted by their declared types.
"""

from fgc.runtime.data.evidence import entry, example
from fgc.runtime.data.joining import join, united
from fgc.runtime.data.predictions import by_cell, by_target, can_append, prediction_text, write_predictions
from fgc.runtime.data.sources import read, rereadable
from fgc.runtime.data.streaming import Shard, shards, stream, stretches
from fgc.runtime.data.writing import write_array, write_rows

__all__ = [
    "Shard",
    "by_cell",
    "by_target",
    "can_append",
    "entry",
    "example",
    "join",
    "prediction_text",
    "read",
    "rereadable",
    "shards",
    "stream",
    "stretches",
    "united",
    "write_array",
    "write_predictions",
    "write_rows",
]
