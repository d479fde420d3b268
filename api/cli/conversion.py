"""`fgc convert`: any model becomes a network of tables, which each format can write."""

from __future__ import annotations

import warnings

import numpy as np

from fgc.base import files
from fgc.base.errors import ModelWarning, OptionError
from fgc.cli.script import Script
from fgc.compiler.network import Network
from fgc.runtime.formats import bif, fg, networks, uai
from fgc.runtime.options import Options


def convert(script: Script, path: str) -> None:
    ending = files.suffix(path)
    if ending not in (".fg", ".uai", ".bif"):
        raise OptionError(f"`{path}` does not end in .fg, .uai or .bif")
    script.prepare()
    posterior, network = script.posterior(), script.model._program.network
    variables = posterior._variables
    if network is None:
        posterior._problem(Options())  # for its warning about weights that were never set
        names = variables.names()
        labels = [along if isinstance(along, range) else tuple(along) for along in map(variables.example.labels, names)]
        network = networks.tabulate(posterior._free(Options()), names, labels)
    _write(network, path, ending)
    states, ruled_out = variables.states, variables.ruled_out
    seen = np.flatnonzero((states >= 0) & (variables.layout.card > 1))
    if len(seen) and ending == ".uai" and not len(ruled_out):
        uai.write_evidence(
            f"{path.removesuffix('.gz')}.evid", dict(zip(seen.tolist(), states[seen].tolist(), strict=True))
        )
    elif len(seen) or len(ruled_out):
        warnings.warn(
            f"{path} holds the model before its observations, which are no part of a network", ModelWarning, 1
        )


def _write(network: Network, path: str, ending: str) -> None:
    if ending == ".fg":
        files.write_text(path, fg.text(network))
    else:
        (uai if ending == ".uai" else bif).write(path, network)
