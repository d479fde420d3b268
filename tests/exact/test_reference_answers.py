"""Published answers for the UAI competitions' models and the bnlearn networks, through the public calls."""

import csv
import json

import numpy as np
import pytest
from places import SHARED, needs_shared

import fgc

pytestmark = needs_shared
UAI, BIF = SHARED / "data" / "uai", SHARED / "data" / "bif"
INSTANCES = """Alchemy_11 CSP_12 CSP_13 DBN_11 DBN_14 Grids_11 Grids_12 Grids_15 Grids_17 Grids_18 ObjectDetection_11
Pedigree_11 Pedigree_12 Promedus_11 Promedus_13 Promedus_29 Segmentation_11 Segmentation_13 relational_2 relational_3
linkage_16 linkage_19"""


@pytest.mark.parametrize("name", INSTANCES.split())
def test_uai(name):
    row = next(row for row in csv.DictReader((UAI / "index.csv").read_text().splitlines()) if row["name"] == name)
    posterior = fgc.load(UAI / f"{name}.uai.gz").given(UAI / f"{name}.uai.evid")
    last_digit = 10.0 ** -len(row["log10_Z"].partition(".")[2])
    assert posterior.log_z(method="exact").value / np.log(10) == pytest.approx(float(row["log10_Z"]), abs=last_digit)
    marginals, (_, count, *published) = (
        posterior.marginals(method="exact"),
        (UAI / f"{name}.uai.MAR").read_text().split(),
    )
    found = [[len(p), *p] for p in (marginals[f"x{v}"] for v in range(int(count)))]
    np.testing.assert_allclose(np.concatenate(found), np.array(published, float), atol=2e-6, rtol=0)
    best = posterior.map(method="exact").score / np.log(10) - float(row["log10_MAP"])
    assert -1e-6 < best < (1e-6 if row["MAP_status"] == "optimal" else np.inf)


@pytest.mark.parametrize("name", ["asia", "alarm", "insurance", "hepar2", "andes", "pigs", "water", "munin1"])
def test_bif(name):
    model, published = fgc.load(BIF / f"{name}.bif.gz"), json.loads((BIF / f"{name}.json").read_text())
    posterior = model.given(published["evidence"])
    assert posterior.log_z(method="exact").value == pytest.approx(published["ln_p_evidence"], abs=1e-6)
    marginals = posterior.marginals(method="exact")
    for variable, p in published["marginals"].items():
        np.testing.assert_allclose(
            marginals[variable], [p[state] for state in model.labels(variable)], atol=2e-6, rtol=0
        )
