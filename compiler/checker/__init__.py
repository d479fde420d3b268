"""From syntax to a checked `Program`. Each layer imports only those above it in this table.

| files | check |
| --- | --- |
| `names`, `values`, `overflow` | what a name stands for; typed values and their ranges |
| `operators`, `axes`, `loops`, `subscripts` | one construct each, given its checked parts or a way to check them |
| `expressions` | a whole expression, by recursion over those constructs |
| `constants`, `lookups`, `commands`, `arguments`, `distributions`, `priors`, `factors` | the parts of a statement |
| `statements` | a file |
"""
