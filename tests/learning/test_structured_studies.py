"""Analyses with matrices and hidden reals, against msm, mclust, lme4 and mirt."""

import numpy as np
import pytest
from places import SHARED, needs_shared

import fgc

pytestmark = [needs_shared, pytest.mark.filterwarnings("error::fgc.ConvergenceWarning", "error::fgc.ModelWarning")]

CAV = {"rate[1, 2]": (0.127874, 0.009023), "rate[2, 3]": (0.342594, 0.039583), "rate[3, 4]": (0.306458, 0.039389)}
SLOPES = {"Comfort": (1.041, 0.188), "Work": (1.226, 0.182), "Future": (2.301, 0.488), "Benefit": (1.094, 0.183)}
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
}


@pytest.mark.parametrize("study", STUDIES)
def test_published_figures(study):
    """`crossbill` has one start, to spare time: all of its ten end alike."""
    model, (log_likelihood, parameters, figures) = fgc.load(SHARED / f"studies/{study}.fg"), STUDIES[study]
    learn = model._program.commands[0]
    rows, fewer = SHARED / "studies" / learn.arguments[0], {"restarts": 1} if study == "crossbill" else {}
    summary = model.fit(rows, **learn.options, **fewer).summary(rows)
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
