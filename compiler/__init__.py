"""Check, ground, analyse, plan and emit: each a pure step with a printable result."""
