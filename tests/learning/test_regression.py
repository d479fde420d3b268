"""Standard errors of regressions, against statsmodels."""

import numpy as np
import pytest

import fgc

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("origin", [0, 1e3, 1e7])
def test_standard_errors_hold_where_the_closed_form_runs_out_of_digits(origin):
    logit, random = pytest.importorskip("statsmodels.api").Logit, np.random.default_rng(1)
    x = random.normal(size=500)
    y = random.random(500) < 1 / (1 + np.exp(-x))
    model, rows = (
        fgc.compile("data x: real\nvar y: bool\nweight a, b\nfactor: y * (a + b * x)"),
        {"x": x + origin, "y": y},
    )
    summary, peer = model.fit(rows).summary(rows), logit(y, np.c_[np.ones(500), x]).fit(disp=0)
    np.testing.assert_allclose([summary.estimate["b"], summary.stderr["b"]], [peer.params[1], peer.bse[1]], rtol=1e-4)


def test_a_softmax_without_a_reference_level_determines_only_differences():
    logit, random = pytest.importorskip("statsmodels.api").MNLogit, np.random.default_rng(2)
    rows = {
        "x": (x := random.normal(3, 2, 300)),
        "y": (np.outer(x, [0, 0.3, -0.2]) + random.gumbel(size=(300, 3))).argmax(1),
    }
    model = fgc.compile("data x: real\nvar y: 3\nweight a[3], b[3], unused\nfactor: a[y] + b[y] * x + 0 * unused")
    summary, peer = model.fit(rows).summary(rows), logit(rows["y"], np.c_[np.ones(300), x]).fit(disp=0)
    assert summary.parameters == 4 and np.isnan([*summary.stderr["b"], summary.stderr["unused"]]).all()
    np.testing.assert_allclose(summary.of("b[2] - b[0]")[:2], [peer.params[1, 1], peer.bse[1, 1]], rtol=1e-5)
