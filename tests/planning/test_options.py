"""Options and reports."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest

import fgc
from fgc.runtime.core.options import Options
from fgc.runtime.core.report import Report


@pytest.mark.parametrize(
    ("name", "given", "value"),
    [
        ("memory", "8GB", 8 << 30),
        ("memory", "1.5 mib", 3 << 19),
        ("memory", 1e6, 10**6),
        ("time", "0.5", 0.5),
        ("sweeps", "1e3", 1000),
        ("seed", str(2**64 - 1), 2**64 - 1),
        ("seed", np.int64(3), 3),
        ("method", "Gibbs", "gibbs"),
        ("tol", 0, 0.0),
        ("time", None, 10.0),
    ],
)
def test_values_may_be_text(name, given, value):
    assert getattr(Options.of(**{name: given}), name) == value


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"sweep": 3}, "did you mean `sweeps`"),
        ({"method": "gibs"}, "did you mean `gibbs`"),
        ({"blocks": 3}, "one of auto, single, trees"),
        ({"time": 0}, "above 0"),
        ({"time": math.inf}, "finite"),
        ({"tol": "nan"}, "finite"),
        ({"chains": 2.5}, "whole number of at least 1"),
        ({"threads": True}, "whole number"),
        ({"sweeps": 10**400}, "whole number from 1"),
        ({"memory": "lots"}, "8GB"),
    ],
)
def test_a_bad_option_says_what_is_right(given, message):
    with pytest.raises(fgc.OptionError, match=message):
        Options.of(**given)


def test_seeds_are_fresh():
    assert len({Options().seed for _ in range(3)}) > 1


def test_options_need_no_numba():
    code = "import sys, fgc.runtime.core.options, fgc.runtime.core.report, fgc.runtime.formats.fg"
    code += "; exit('numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_report_is_one_line_and_valid_json():
    report = Report("gibbs", False, False, 1.5, chains=16, sweeps=2000, rhat=math.inf, ess=0.0, seed=7, timed_out=True)
    assert str(report) == (
        "gibbs (approximate), 16 chains, 2,000 sweeps, R-hat inf, ESS 0, seed 7, 1.50 s, cut short by the clock, "
        "NOT CONVERGED"
    )
    assert json.loads(json.dumps(report.as_dict(), allow_nan=False))["rhat"] is None
    assert str(Report("exact", True, width=3, proved=True)) == "exact, width 3, 0.00 s"
    assert "within 0.25 of the best" in str(Report("trws", False, proved=False, gap=0.25))
