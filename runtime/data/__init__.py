"""Examples from files, frames and mappings, as the batches that the compiler grounds.

source -> Part (cells as given, with shapes and places) -> sources added and merged -> sizes solved -> Batch
"""

from fgc.runtime.data.evidence import entry, example
from fgc.runtime.data.sources import read

__all__ = ["entry", "example", "read"]
