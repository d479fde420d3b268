import sys

import arviz
import numpy as np
import pytest
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

import fgc
from fgc.cli import main

ODD = "<b>$\\frac$</b>"
TEXT = """
domain Sky = {sun, "<b>$\\\\frac$</b>", fog}
domain Day = 1..4
var y[Day]: Sky
var grid[2, 3]: bool
var wet: bool
weight T[Sky, Sky] = [[1, 0, 0], [0, 1, 0], [0, 0, 1]]
factor link for d: T[y[d], y[d+1]]
factor for i, j: 0.5 * (grid[i, j] == wet)
"""
POSTERIOR = fgc.compile(TEXT).given({"y[1]": "fog"})


def ticks(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def test_pictures_follow_the_shape_and_carry_the_model_s_labels(tmp_path):
    marginals = POSTERIOR.marginals()
    bars, chain, grid = marginals.plot(tmp_path / "p.png").axes[:3]
    assert [bar.get_width() for bar in bars.patches] == pytest.approx(marginals["wet"])
    assert (ticks(chain.yaxis), ticks(chain.xaxis)) == (["sun", ODD, "fog"], ["1", "2", "3", "4"])
    assert np.array_equal(chain.images[0].get_array(), marginals["y"].T)
    assert np.array_equal(grid.images[0].get_array(), marginals["grid"][..., 1])
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_every_kind_of_result_has_a_picture():
    draws = POSTERIOR.sample(40, method="gibbs", chains=4, sweeps=1000, seed=0)
    for subject in (POSTERIOR.map(), POSTERIOR.max_marginals("y"), POSTERIOR.factor_marginals("link"), POSTERIOR.model):
        assert subject.plot()._repr_png_()
    assert "traces of 4 of the 4 chains" in [axes.get_title("left") for axes in draws.plot().axes]
    with pytest.raises(fgc.OptionError, match="nothing to plot"):
        POSTERIOR.log_z().plot()


def test_a_sampled_fit_plots_its_gradient_norms():
    model = fgc.compile("var a, b: bool\nweight w\nfactor: w * (a == b)")
    fitted = model.fit({"a": [1, 0, 1, 1], "b": [1, 0, 0, 1]}, method="gibbs", seed=0)
    (line,) = fitted.plot().axes[0].lines
    assert np.isfinite(line.get_ydata()).all()
    assert tuple(line.get_ydata()) == fitted.training.gradient_norms


def test_the_command_line_plots_and_draws(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.fg").write_text(TEXT + "query top 3\nquery logz")
    assert main(["run", "m.fg", "--plot", "top.svg"]) == main(["explain", "m.fg", "--draw", "graph.pdf"]) == 0
    assert "<b>" not in (tmp_path / "top.svg").read_text().replace("<!-- <b>", "")
    assert (tmp_path / "graph.pdf").stat().st_size
    assert main(["run", "m.fg", "--plot", "top.doc"]) == 2


def test_dot_keeps_text_as_text_and_a_large_graph_is_drawn_by_templates(tmp_path):
    text = 'const n = 2\nvar y[{"a\\"];"}]: bool\nvar z[n]: bool\nfactor pull for i: 1.0 * z[i]'
    fgc.compile(text).given().draw(tmp_path / "small.dot")
    assert 'label="y[a\\"];]"' in (tmp_path / "small.dot").read_text()
    fgc.compile(text, {"n": 1000}).given().draw(tmp_path / "large.dot")
    assert (tmp_path / "large.dot").read_text().count("--") == 1


def test_frames_and_arviz():
    frame = POSTERIOR.marginals("y[2]").to_frame()
    assert frame.to_dict("list") == {
        "variable": ["y[2]"] * 3,
        "label": ["sun", ODD, "fog"],
        "p": pytest.approx(np.array([1, 1, np.e]) / (2 + np.e)),
    }
    assert frame.attrs["report"]["exact"]
    draws = POSTERIOR.sample(42, method="gibbs", chains=4, sweeps=1000, seed=0)
    assert draws.to_frame()["grid[1, 2]"].tolist() == draws["grid"][:, 1, 2].tolist()
    posterior = draws.to_arviz().posterior
    assert posterior["y"].shape == (4, 10, 4)
    assert (posterior["y"].sel(y_Day=1) == 2).all()
    assert posterior["wet"].sel(chain=1).values.tolist() == draws["wet"][1:40:4].tolist()
    assert arviz.summary(draws.to_arviz(), ["wet"], kind="stats", round_to=9)["mean"].item() == pytest.approx(
        draws["wet"][:40].mean()
    )


def test_html_keeps_text_as_text():
    for subject in (
        POSTERIOR.marginals(),
        POSTERIOR.sample(99),
        POSTERIOR.joint("y[2]"),
        POSTERIOR.model.with_weights(T=1),
    ):
        assert "&lt;b&gt;" in subject._repr_html_()
        assert "<b>" not in subject._repr_html_()
    assert repr(POSTERIOR.plan()) == str(POSTERIOR.plan())


def test_a_cell_defines_a_model_and_errors_name_its_lines():
    shell = InteractiveShell.instance()
    shell.run_line_magic("load_ext", "fgc")
    shell.run_cell_magic("fg", "coin", "var heads: bool\nfactor: log(3) * heads\n")
    assert shell.user_ns["coin"].given().marginals()["heads"] == pytest.approx([0.25, 0.75])
    with pytest.raises(UsageError, match="<cell>:3:9"):
        shell.run_cell_magic("fg", "", "var heads: bool\nfactor: haeds\n")


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(fgc.Error, match=r'pip install "(matplotlib>=[0-9.]+|\.\[plot\])"$'):
        POSTERIOR.marginals().plot()
