"""Whole analyses, against the figures of R's packages."""

import numpy as np
import pytest
from places import SHARED, needs_shared

import fgc

pytestmark = [needs_shared, pytest.mark.filterwarnings("error::fgc.ConvergenceWarning", "error::fgc.ModelWarning")]

CAV = {"rate[1, 2]": (0.127874, 0.009023), "rate[2, 3]": (0.342594, 0.039583), "rate[3, 4]": (0.306458, 0.039389)}
SLOPES = {"Comfort": (1.041, 0.188), "Work": (1.226, 0.182), "Future": (2.301, 0.488), "Benefit": (1.094, 0.183)}
ELK = {  # the states may come in either order
    "min(mean[0], mean[1])": (0.35247, 0.03256),
    "max(mean[0], mean[1])": (3.33306, 0.42022),
    "kappa[0] if mean[0] < mean[1] else kappa[1]": (0.60116, 0.07806),
    "kappa[1] if mean[0] < mean[1] else kappa[0]": (0.22247, 0.13605),
    "base[0, 1] if mean[0] < mean[1] else base[1, 0]": (-2.03851, 0.29763),
    "slope[0, 1] if mean[0] < mean[1] else slope[1, 0]": (-0.36578, 0.25631),
}
HOUSING = {
    "influence[High]": (1.28882, 0.12716),
    "contact": (0.36028, 0.09554),
    "cut[0]": (-0.49614, 0.12485),
    "cut[1]": (0.69071, 0.12547),
}
STUDIES = {  # (the log likelihood, the count of parameters, estimates with their standard errors)
    "cav": (-1984.39895, 7, CAV),
    "cav_misread": (
        -1966.86895,
        9,
        {"rate[1, 2]": (0.089627, 0.007689), "rate[2, 3]": (0.258694, 0.039672), "reads[1, 2]": (0.026906, 0.007235)},
    ),
    "iris": (-180.18548, 44, {"min(share[0], share[1], share[2])": (0.29919, None)}),
    "cbpp": (-91.98337, 5, {"base": (-1.39922, 0.23351), "later[4]": (-1.57948, 0.42760), "sigma": (0.64752, None)}),
    "science": (-1608.8694, 16, {f"slope[{item}]": figures for item, figures in SLOPES.items()}),
    "crossbill": (-2409.8683, 5, {"detect": (-2.21422, 0.19224), "sigma": (2.52705, 0.17779)}),
    "elk": (-1887.4456, 15, ELK),
    "housing": (-1739.5746, 8, HOUSING),
    "zinb": (-1549.9909, 13, {"b[5]": (0.024786, 0.003493), "g[5]": (-0.88229, 0.31623), "theta": (2.65477, 0.35964)}),
    "mallard": (-247.60332, 8, {"a[2]": (-1.50674, 0.24671), "b[2]": (-0.36894, 0.15212)}),
    "election": (-20609.273, 112, {}),
    "speed": (-248.9722, 11, {}),
    "occupancy": (-174.37957, 4, {"p_temp": (-1.8936, 0.2910)}),
}


@pytest.mark.parametrize("study", STUDIES)
def test_published_figures(study):
    """`crossbill` has one start, to spare time: all of its ten end alike."""
    model, (log_likelihood, parameters, figures) = fgc.load(SHARED / f"studies/{study}.fg"), STUDIES[study]
    learn, summarise = model._program.commands
    rows, fewer = SHARED / "studies" / learn.arguments[0], {"restarts": 1} if study == "crossbill" else {}
    summary = model.fit(rows, **learn.options, **fewer).summary(rows, **summarise.options)
    assert summary.left_out == 25 * (study == "election")
    assert study != "speed" or (summary.aic, summary.bic) == pytest.approx((519.9444, 564.8739), abs=0.01)
    assert summary.log_likelihood == pytest.approx(log_likelihood, abs=0.005) and summary.parameters == parameters
    for expression, (value, stderr) in figures.items():
        found = summary.of(expression)
        assert found.value == pytest.approx(value, rel=1e-3)
        assert stderr is None or found.stderr == pytest.approx(stderr, rel=0.02)


def test_cav_in_days():
    """Each death has a density, which the unit divides."""
    rows = pytest.importorskip("pandas").read_csv(SHARED / "studies/cav.csv")
    rows["years"] *= 365.25
    summary = fgc.load(SHARED / "studies/cav.fg").fit(rows).summary(rows)
    in_years = summary.log_likelihood + (rows["state"] == 4).sum() * np.log(365.25)
    assert in_years == pytest.approx(STUDIES["cav"][0], abs=0.005)
    for expression, figures in CAV.items():
        assert summary.of(f"365.25 * {expression}")[:2] == pytest.approx(figures, rel=1e-3)


def test_elk_in_metres():
    """Each step above 0 has a density, which the unit divides."""
    rows = pytest.importorskip("pandas").read_csv(SHARED / "studies/elk.csv")
    rows["step"] *= 1000
    summary = fgc.load(SHARED / "studies/elk.fg").fit(rows, seed=1).summary(rows)
    in_km = summary.log_likelihood + (rows["step"] > 0).sum() * np.log(1000)
    assert in_km == pytest.approx(STUDIES["elk"][0], abs=0.005) and summary.parameters == 15
    for expression, figures in ELK.items():
        unit = 1000 if expression.startswith("m") else 1
        assert summary.of(f"({expression}) / {unit}")[:2] == pytest.approx(figures, rel=1e-3)
