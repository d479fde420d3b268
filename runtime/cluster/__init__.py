"""Work spread over a Dask cluster. Dask schedules and carries everything, and rebuilds what a dead worker held.

`workers` is all that knows Dask's futures. On it, `shares` deals examples out, `corpus` sums losses over them, and
`runs` spreads chains. Only a call that is given a client imports any of this.
"""
