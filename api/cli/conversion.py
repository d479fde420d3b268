"""`fgc convert`: any model becomes a network of tables, which each format can write."""

from __future__ import annotations

import os
import warnings
from dataclasses import replace

import numpy as np

from fgc.base import files
from fgc.base.errors import ModelWarning, OptionError
from fgc.cli.script import NETWORKS, Script
from fgc.compiler.network import Network
from fgc.posterior import Posterior
from fgc.runtime.core.options import Options
from fgc.runtime.formats import bif, fg, networks, uai
from fgc.runtime.formats.bayesian import as_bayesian


def convert(script: Script, path: str) -> None:
    ending = files.suffix(path)
    if ending not in NETWORKS:
        raise OptionError(f"`{path}` does not end in .fg, .uai or .bif")
    script.prepare()
    write(script.posterior(), path)


def write(posterior: Posterior, path: str) -> None:
    ending, network = files.suffix(path), posterior.model._network
    variables = (on := posterior._grounded()).variables
    if network is None or posterior._batch.columns.keys() - variables.layout.fields.keys():  # as an intervention adds
        on.problem(Options())  # for its warning about weights that were never set
        names = variables.names()
        labels = [along if isinstance(along, range) else tuple(along) for along in map(variables.example.labels, names)]
        network = networks.tabulate(on.free(Options()), names, labels)
        network = replace(network, bayesian=posterior._program.is_directed and ending == ".bif")
    states, ruled_out = variables.states, variables.ruled_out
    seen = np.flatnonzero((states >= 0) & (variables.layout.card > 1))
    if ending == ".uai":
        _write_uai(
            network, path, {} if len(ruled_out) else dict(zip(seen.tolist(), states[seen].tolist(), strict=True))
        )
    elif ending == ".fg":
        files.write_text(path, fg.text(network))
    else:
        bif.write(path, networks.as_nodes(as_bayesian(network)))
    if len(ruled_out) or (len(seen) and ending != ".uai"):
        warnings.warn(
            f"{path} holds the model before its observations, which are no part of a network", ModelWarning, 1
        )


def _write_uai(network: Network, path: str, evidence: dict[int, int]) -> None:
    """The model, with its evidence beside it. An evidence file gives way only to new evidence, and with its model."""
    name = files.unpacked_name(path)
    beside, twins = f"{name}.evid", [name + packing for packing in ("", *files.PACKINGS) if name + packing != path]
    shared, found = any(map(os.path.exists, twins)), os.path.isfile(beside)
    if shared:  # m.uai.evid is that of m.uai too, and is not for m.uai.gz to change
        files.note_input(beside)
    if evidence:
        files.note_output(beside)
        if found and not os.path.exists(path):
            raise OptionError(f"`{beside}` is there already, and would be overwritten", hint="move it, or name another")
    uai.write(path, network)
    if evidence:
        uai.write_evidence(beside, evidence)
    elif found:
        message = f"{beside} is left as it was, and may not fit the new {path}: it goes by the numbers of the variables"
        warnings.warn(message, ModelWarning, 1)
