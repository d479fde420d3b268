"""What every layer and the emitted code need: errors, limits, the kernel cache, vectors and random numbers."""
