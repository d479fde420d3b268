"""Examples from files, frames and mappings, as the batches that the compiler grounds."""
