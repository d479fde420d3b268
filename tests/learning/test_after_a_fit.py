"""What follows a fit, against statsmodels, closed forms and published figures."""

import io
import json
import math
import os
import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from agreement import close
from places import SHARED, needs_shared
from scipy import optimize, special, stats
from test_summary import LOGISTIC, logistic_data

import fgc
from fgc.base import processes
from fgc.cli import main

NORMAL = """
data dose: real
var y: real
weight a, b, sd > 0
let variance = sd ** 2
factor: y ~ normal(a + b * dose, sd)
"""
HMM = """
size K, n
group by "series"
var rt[n]: real
var state[n]: K
simplex weight start[K], move[K, K]
weight mean[K], sd[K] > 0
factor: state[0] ~ categorical(start)
factor for t: state[t+1] ~ categorical(move[state[t]])
factor for t: rt[t] ~ normal(mean[state[t]], sd[state[t]])
"""
THREE_KINDS = f"""{HMM}
var count[n]: int
var label[n]: 3
weight rate[K] > 0
simplex weight says[K, 3]
factor for t: count[t] ~ poisson(rate[state[t]])
factor for t: label[t] ~ categorical(says[state[t]])
"""
EFFECT = "size n\nvar y[n], u: real\nweight m, s > 0\nfactor: u ~ normal(m, s)\nfactor for i: y[i] ~ normal(u, 1)"
TRUTH = {"start": 0.5, "move": [[0.95, 0.05], [0.1, 0.9]], "mean": [0, 3], "sd": [1, 0.7]}
STUDIES = SHARED / "studies"


def run(words):
    return main(words.split())


@cache
def line():
    """A regression whose errors grow with the dose."""
    random = np.random.default_rng(0)
    rows = {"dose": (dose := np.linspace(0, 2, 30)), "y": 1 + 0.3 * dose + random.normal(size=30) * (0.3 + dose)}
    return rows, fgc.compile(NORMAL).fit(rows)


@cache
def series():
    return fgc.compile(HMM, {"K": 2}).with_weights(TRUTH).simulate([{"n": 150}] * 2, seed=1, complete=True)


@needs_shared
def test_speed_has_three_states_as_in_depmixs4():
    found = fgc.compare({K: fgc.compile(HMM, {"K": K}) for K in (1, 2, 3, 4)}, STUDIES / "speed.csv", seed=1)
    assert list(found.to_frame().bic) == pytest.approx([622.83, 211.27, 195.40, 205.09], abs=0.006)
    assert found.best == 3 and "prefers K = 3" in str(found)


class TestIntervals:
    @pytest.mark.parametrize("robust", [False, True])
    def test_a_grid_the_covariance_and_the_sandwich_are_those_of_a_glm(self, robust):
        (x, y), counts = logistic_data(), np.arange(200) % 3
        fitted = fgc.compile(LOGISTIC, {"d": 2}).fit(rows := {"x": x, "y": y}, example_weights=counts)
        s, design = fitted.summary(rows, level=0.9, robust=robust), sm.add_constant(x.repeat(counts, axis=0))
        glm = sm.GLM(y.repeat(counts), design, sm.families.Binomial()).fit(cov_type="HC0" if robust else "nonrobust")
        close(np.asarray(s.covariance), glm.cov_params(), 1e-5)
        close(s.covariance["b", "w[1]"], glm.cov_params()[0, 2], 1e-5)
        close(np.c_[s.lower["w"], s.upper["w"]], glm.conf_int(0.1)[1:], 1e-5)
        grid = np.c_[np.linspace(-6, 6, 7), np.full(7, 0.5)]
        theirs = glm.get_prediction(np.c_[np.ones(7), grid]).summary_frame(alpha=0.1).to_numpy()
        by_name = s.of("sigmoid(b + w[0] * u + w[1] * v)", {"u": grid[:, 0], "v": 0.5})
        for ours in (by_name, s.of("sigmoid(b + sum(w[k] * x[k] for k))", {"x": grid})):
            close(np.c_[ours.value, ours.stderr, ours.lower, ours.upper], theirs, 1e-5)

    def test_they_are_on_the_log_or_logit_scale_of_what_is_bounded(self, interpreted):
        text = "var k: 3\nsimplex weight p[3]\nlet other[j in 3 if j > 0] = 1 - p[j]\nfactor: k ~ categorical(p)"
        rows, p = {"k": [0] * 17 + [1, 2, 2]}, np.array([17, 1, 2]) / 20
        s = fgc.compile(text).fit(rows).summary(rows)
        ends = special.expit(special.logit(p) + np.outer([-1.959964, 1.959964], 1 / np.sqrt(20 * p * (1 - p))))
        close([s.lower["p"], s.upper["p"]], ends, 1e-5)
        close(s.to_frame()[["lower", "upper"]], np.r_[ends.T, 1 - ends.T[1:, ::-1]], 1e-5)
        close(s.of("100 * (p[0] + p[2])")[2:], 100 * (1 - ends[::-1, 1]), 1e-5)
        rows, fitted = line()
        s, spread = fitted.summary(rows), np.exp(np.array([-1.959964, 1.959964]) / math.sqrt(60))
        close([s.lower["sd"], s.upper["sd"]], s.estimate["sd"] * spread, 1e-5)
        close([s.of("sd ** 2")[2:], s.rows()[1][-1][3:5]], [(s.estimate["sd"] * spread) ** 2] * 2, 1e-5)

    def test_a_table_may_hold_labels(self):
        model = fgc.compile("domain Sex\ndata sex: Sex\nvar y: bool\nweight w[Sex]\nfactor: y * w[sex]")
        rows = {"sex": ["f"] * 10 + ["m"] * 10, "y": [1] * 3 + [0] * 9 + [1] * 8}
        s = model.fit(rows).summary(rows)
        for name in ("sex", "who"):
            close(s.of(f"sigmoid(w[{name}])", pd.DataFrame({name: ["m", "f"]})).value, [0.8, 0.3], 1e-5)
        with pytest.raises(fgc.DataError, match="not a label that training saw"):
            s.of("w[sex]", {"sex": ["x"]})

    @pytest.mark.parametrize(
        ("call", "message"),
        [
            (lambda s: s.of("a + b * dose"), "reads no example"),
            (lambda s: s.of("a + b * dose", {"does": [1]}), "no column `dose`"),
            (lambda s: s.of("a + b * dose", {"dose": [1, 2], "z": [1]}), "one length"),
            (lambda s: s.of("a + b * dose", [1, 2]), "mapping of columns"),
            (lambda s: s.profile("c"), "not declared"),
            (lambda s: s.covariance["a", "c"], "no free entry"),
            (lambda s: line()[1].summary(line()[0], level=95), "between 0 and 1"),
        ],
    )
    def test_mistakes_are_named(self, call, message):
        with pytest.raises(fgc.Error, match=message):
            call(line()[1].summary(line()[0]))

    def test_a_sandwich_of_too_few_examples_is_in_doubt(self):
        rows = {"rt": series()["rt"]}
        with pytest.warns(fgc.ConvergenceWarning, match="and there are 2"):
            s = fgc.compile(HMM, {"K": 2}).fit(rows, seed=1).summary(rows, robust=True)
        assert np.isnan(s.stderr["mean"]).all()


class TestProfiles:
    def test_those_of_a_normal_regression_have_closed_forms(self):
        (rows, fitted), cut = line(), stats.chi2.ppf(0.9, 1)
        s = pickle.loads(pickle.dumps(fitted.summary(rows, level=0.9)))
        found, reach = s.profile("b", "variance"), s.stderr["b"] * math.sqrt(30 * math.expm1(cut / 30))
        ratios = [optimize.brentq(lambda r: 30 * (math.log(r) + 1 / r - 1) - cut, 1, end) for end in (0.1, 10)]
        expected = [s.estimate["b"] + [-reach, reach], s.estimate["sd"] ** 2 * np.array(ratios)]
        close(np.c_[found.lower, found.upper], expected, 1e-3)
        assert found.failed == 0 and list(s.profile().curves) == ["a", "b", "sd"]

    def test_an_estimate_on_a_bound_has_one_side(self, interpreted):
        rows = {"k": [0] * 12 + [1] * 8}
        s = fgc.compile("var k: 3\nsimplex weight p[3]\nfactor: k ~ categorical(p)").fit(rows).summary(rows)
        close([(found := s.profile("p[2]")).lower, found.upper], [0, -math.expm1(-3.841459 / 40)], 1e-3)

    def test_processes_give_the_same_as_one(self, monkeypatch):
        rows, fitted = line()
        null, options = fgc.compile(NORMAL).fit(rows, fixed={"b": 0}), {"bootstrap": 6, "seed": 1}

        def results(threads):
            test = fgc.compare([null, fitted], rows, threads=threads, **options).tests[2]
            return [*fitted.summary(rows, threads=threads).profile().upper, *test.replicates]

        alone = results(1)
        monkeypatch.setattr(processes, "_START_SECONDS", 0.0)
        close(results(2), alone, 1e-9)
        assert os.getpid() not in processes.spread(lambda _: os.getpid(), range(4), 2, "")[2:]

    @needs_shared
    def test_occupancy_is_as_in_unmarked(self):
        rows = STUDIES / "occupancy.csv"
        s = fgc.load(STUDIES / "occupancy.fg").fit(rows, seed=1).summary(rows)
        assert [(p := s.profile("p_temp")).lower, p.upper] == pytest.approx([-2.5190, -1.3789], abs=1e-4)
        found = s.of("sigmoid(p0 + p_minutes * minutes + p_temp * temp)", {"temp": [-2], "minutes": [0]})
        assert [*found.value, *found.lower, *found.upper] == pytest.approx([0.98196, 0.93060, 0.99549], abs=2e-5)

    def test_a_random_effect_is_as_its_closed_form(self):
        random = np.random.default_rng(0)
        y = random.standard_t(4, size=(40, 1)) + random.normal(size=(40, 4))
        s, means = fgc.compile(EFFECT).fit({"y": y}, seed=1).summary({"y": y}, robust=True), y.mean(axis=1)
        close(s.of("s ** 2").stderr, math.sqrt(((means - means.mean()) ** 2).var() / 40), 1e-4)
        close(s.profile("m").upper, means.mean() + means.std() * math.sqrt(math.expm1(3.841459 / 40)), 1e-3)


class TestOrderOfStates:
    def test_means_rise_whatever_the_seed(self):
        fits = [fgc.compile(HMM, {"K": 2}).fit({"rt": series()["rt"]}, seed=seed) for seed in range(6)]
        for fitted in fits:
            close(fitted.weights["mean"], [0, 3], 0.2)
            close(fitted.weights["move"], fits[0].weights["move"], 1e-3)

    def test_given_values_keep_their_order(self):
        rows, model = {"rt": series()["rt"]}, fgc.compile(HMM, {"K": 2}).with_weights(TRUTH, mean=[2, 1])
        for restarts in (1, 6):
            close(model.fit(rows, restarts=restarts, seed=1).weights["mean"], [3, 0], 0.2)

    def test_logits_against_a_reference_state_follow(self, interpreted):
        text = "var y: real\nvar c: 3\nweight z[k in 3 if k > 0], mean[3]\nfactor: c ~ categorical_logit(z)\n"
        model, counts = fgc.compile(text + "factor: y ~ normal(mean[c], 1)"), [10, 5, 20]
        y = np.repeat([-10, 0, 10], counts) + np.random.default_rng(0).normal(size=35)
        for seed in range(3):
            close(model.fit({"y": y}, seed=seed, restarts=4).weights["z"], np.log([1, 0.5, 2]), 1e-3)


class TestResiduals:
    def test_they_are_standard_normal_and_uncorrelated_unless_states_are_too_few(self):
        more = {"rate": [1, 6], "says": [[0.8, 0.15, 0.05], [0.1, 0.2, 0.7]]}
        truth = fgc.compile(THREE_KINDS, {"K": 2}).with_weights(TRUTH | more)
        drawn = truth.simulate([{"n": 1000}] * 3, seed=1)
        rows = {name: drawn[name] for name in ("rt", "count", "label")}
        one = fgc.compile(THREE_KINDS, {"K": 1}).fit(rows, seed=1)
        for name in rows:
            z = np.asarray(right := truth.residuals(rows, name, seed=1))
            assert z.shape == (3, 1000) and stats.kstest(z.ravel(), "norm").pvalue > 0.01
            assert abs((z[:, 1:] * z[:, :-1]).mean()) < 3 / math.sqrt(3000) and right.statistics["p_independent"] > 0.01
            wrong = one.residuals(rows, name, seed=1).statistics
            assert wrong["autocorrelation"] > 0.15 and wrong["p_independent"] < 1e-9
        assert one.residuals(rows, "rt").statistics["p_normal"] < 1e-9

    def test_one_seed_may_draw_the_data_the_simulation_and_the_residuals(self):
        dose, model = np.random.default_rng(1).normal(size=2000), fgc.compile(NORMAL).with_weights(a=0, b=0, sd=1)
        assert abs(np.corrcoef(dose, model.simulate({"dose": dose}, seed=1)["y"])[0, 1]) < 0.07
        coin = fgc.compile("data p: real\nvar y: bool\nfactor: y ~ bernoulli(p)")
        close(coin.residuals(coin.simulate({"p": np.full(2000, 0.5)}, seed=1), seed=1).statistics["sd"], 1, 0.05)

    def test_they_and_the_likelihoods_are_those_of_the_forward_filter(self):
        model, rt = fgc.compile(HMM, {"K": 2}).with_weights(TRUTH), series()["rt"][:, :20].copy()
        rt[0, 3], ahead, each, total = np.nan, np.full((2, 2), 0.5), stats.norm(TRUTH["mean"], TRUTH["sd"]), 0
        expected = np.empty(rt.shape)
        for t, y in enumerate(rt.T[..., None]):
            expected[:, t] = special.ndtri((ahead * each.cdf(y)).sum(axis=1))
            joint = ahead * np.where(np.isnan(y), 1, each.pdf(y))
            total, ahead = total + np.log(joint.sum(axis=1)), joint / joint.sum(axis=1, keepdims=True) @ TRUTH["move"]
        close(np.asarray(model.residuals({"rt": rt})), expected, 1e-8)
        close(model.log_likelihoods({"rt": rt}), total, 1e-8)
        assert (np.isnan(model.simulate({"rt": rt}, seed=1)["rt"]) == np.isnan(rt)).all()

    @pytest.mark.parametrize("spread", [0.5, 30])
    def test_a_random_effect_is_given_the_earlier_entries_alone(self, spread):
        factor = np.linalg.cholesky(spread**2 + np.eye(6))
        z = np.random.default_rng(0).normal(size=(5, 6))
        close(np.asarray(fgc.compile(EFFECT).with_weights(m=1, s=spread).residuals({"y": 1 + z @ factor.T})), z, 1e-4)

    def test_after_a_gap_in_an_autoregression_they_are_two_steps_ahead(self):
        model = fgc.compile("size n\nvar y[n]: real\nfactor for t: y[t+1] ~ normal(0.8 * y[t], 1)")
        found = model.residuals([{"y": [1, 2, None, 0.5, -1]}])
        close(np.asarray(found), [np.nan, 1.2, np.nan, (0.5 - 1.28) / math.sqrt(1.64), -1.4], 1e-4)

    def test_a_row_of_a_normal_mixture_is_taken_entry_by_entry(self):
        text = "var x[2]: real\nvar c: 2\nweight m[2, 2]\ncovariance weight S[2, 2, 2]\n"
        m, S = np.array([[0, 1], [2, -1]]), np.array([[[1, 0.6], [0.6, 2]], [[0.5, -0.2], [-0.2, 1]]])
        model = fgc.compile(text + "factor: x ~ multi_normal(m[c], S[c])").with_weights(m=m, S=S)
        x, first = np.random.default_rng(0).normal(1, 1, (9, 2)), stats.norm(m[:, 0], np.sqrt(S[:, 0, 0]))
        slope, odds = S[:, 0, 1] / S[:, 0, 0], first.pdf(x[:, :1])
        second = stats.norm(m[:, 1] + slope * (x[:, :1] - m[:, 0]), np.sqrt(S[:, 1, 1] - slope * S[:, 0, 1]))
        expected = np.c_[first.cdf(x[:, :1]).mean(1), (odds * second.cdf(x[:, 1:])).sum(1) / odds.sum(1)]
        x[0, 0], expected[0] = np.nan, [np.nan, stats.norm.cdf(x[0, 1], m[:, 1], np.sqrt(S[:, 1, 1])).mean()]
        close(special.ndtr(model.residuals({"x": x})), expected, 1e-8)
        curves = [axes.lines[-1].get_data() for axes in model.components({"x": x}).plot().axes]
        assert len(curves) == 2 and all(0.4 < np.trapezoid(y, at) < 1 for at, y in curves)


class TestComparison:
    def test_a_bootstrap_rejects_a_true_null_at_its_level(self):
        """Few rows, at which the chi-squared test rejects too often. The exact test is Student's."""
        dose, model, random, ours, exact = np.arange(6.0), fgc.compile(NORMAL), np.random.default_rng(0), [], []
        for seed in range(40):
            rows = {"dose": dose, "y": random.normal(size=6)}
            models = [model.fit(rows, fixed={"b": 0}, seed=0), model.fit(rows, seed=0)]
            ours.append((test := fgc.compare(models, rows, bootstrap=9, seed=seed, threads=1).tests[2]).p)
            exact.append(stats.linregress(dose, rows["y"]).pvalue)
            assert test.failed == 0
        for level in (0.1, 0.3, 0.5):
            assert stats.binomtest(int((np.array(ours) <= level).sum()), 40, level).pvalue > 0.02
        assert np.corrcoef(ours, exact)[0, 1] > 0.8

    def test_fits_that_fail_are_counted_but_separable_data_are_no_failure(self):
        model, rows = fgc.compile(LOGISTIC, {"d": 1}), {"x": np.arange(6.0)[:, None], "y": [0, 1, 0, 0, 1, 1]}
        models = {"null": model.fit(rows, fixed={"w": 0}), "free": model.fit(rows)}
        test = fgc.compare(models, rows, bootstrap=120, seed=2).tests["free"]  # one in 32 splits in the middle
        assert test.failed == 0 and test.replicates.max() == pytest.approx(12 * math.log(2), abs=0.01)
        with pytest.warns(fgc.ConvergenceWarning, match="5 of the 5 replicates for free failed"):
            found = fgc.compare(models, rows, bootstrap=5, seed=1, iterations=0)
        assert found.to_frame().failed[1] == 5 and math.isnan(found.tests["free"].p)


def test_each_result_prints_and_becomes_a_frame_json_and_a_picture():
    rows, hmm = {"rt": series()["rt"]}, fgc.compile(HMM, {"K": 2})
    s = (found := fgc.compare([hmm], rows, seed=1)).summaries[1]
    results = {
        "BIC": (found, 1),
        "mean[1]": (s.profile("mean"), 2),
        "move[0, 1]": (s.covariance, 10),
        "Of mean[k]": (s.of("mean[k]", {"k": [0, 1]}), 2),
        "Of exp": (s.of("exp(mean[0] * x)", {"x": range(30)}), 30),
        "300 rows": (found.models[1].simulate(rows, seed=1), 300),
        "300 residuals": (found.models[1].residuals(rows), 300),
        "decoded": (found.models[1].components(rows), 2),
    }
    for words, (result, count) in results.items():
        assert words in str(result) and len(result.to_frame()) == count and result._repr_html_()
        assert json.dumps(result.as_dict(), allow_nan=False) and result.plot().axes[0].has_data()


class TestCommands:
    @pytest.fixture(autouse=True)
    def files(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        series().to_frame().drop(columns="state").assign(note="a").to_csv("rows.csv", index=False)
        pd.DataFrame(line()[0]).to_csv("line.csv", index=False)
        (tmp_path / "hmm.fg").write_text(HMM)
        (tmp_path / "line.fg").write_text(f'{NORMAL}learn "line.csv"\n')

    def test_from_a_choice_of_states_to_residuals_beside_the_rows(self, capsys):
        assert run("compare hmm.fg rows.csv --set K=1..2 --seed 1 --json -o best.fgm --plot k.png") == 0
        [found], best = json.loads(capsys.readouterr().out), fgc.load("best.fgm")
        assert found["value"]["best"] == 2 and found["value"]["models"][1]["bic"] == best.summary("rows.csv").bic
        assert run("residuals best.fgm rows.csv --target rt") == 0
        out, notes = capsys.readouterr()
        close(pd.read_csv(io.StringIO(out)).rt_residual, np.ravel(best.residuals("rows.csv")), 1e-5)
        assert run("simulate best.fgm rows.csv --seed 2 --complete -o new.csv") == 0
        new = pd.read_csv("new.csv")
        assert list(new) == ["series", "rt", "note", "state"] and "300 residuals" in notes
        close(new.rt, best.simulate("rows.csv", seed=2)["rt"].ravel(), 1e-5)

    def test_the_options_of_a_summary(self, capsys):
        flags = "--level 0.9 --robust --covariance --of a+b*dose --over dose=-1..1 --profile b --json"
        assert main(["summary", "line.fg", *flags.split()]) == 0
        found = {each["command"]: each["value"] for each in json.loads(capsys.readouterr().out)}
        s = line()[1].summary(line()[0], level=0.9, robust=True)
        close(found["covariance"]["values"], np.asarray(s.covariance), 1e-4)
        close([found["of"]["rows"][k]["upper"] for k in (0, 50)], [s.of(f"a {sign} b").upper for sign in "-+"], 1e-4)
        close(found["profile"]["profiles"][0]["lower"], s.profile("b").lower, 1e-4)

    def test_as_statements(self, tmp_path, capsys):
        lines = """
        learn "rows.csv"
        summary "rows.csv" with level = 0.9, of = "mean[k]", over = {k: [0, 1]}, profile = sd
        components "rows.csv" with target = rt
        simulate "rows.csv" with complete = true
        residuals "rows.csv" with target = rt
        """
        (tmp_path / "all.fg").write_text(HMM + lines)
        assert run("run all.fg --set K=2 --seed 1 --json -o out.csv") == 0
        found = {each["command"]: each["value"] for each in json.loads(capsys.readouterr().out)}
        assert " ".join(found) == "learn summary of profile components simulate residuals"
        assert len(found["profile"]["profiles"]) == 2
        close(pd.read_csv("out.csv").rt_residual, np.ravel(found["residuals"]["values"]), 1e-5)

    def test_their_words_may_still_be_names(self):
        model = fgc.compile("var simulate: bool\ndef compare(residuals) { require: residuals }\ncompare(simulate)")
        assert model.given().marginals()["simulate"][1] == 1

    def test_a_comparison_as_a_statement_and_of_files(self, tmp_path, capsys):
        (tmp_path / "k.fg").write_text(f'{HMM}compare "rows.csv" with set = {{K: [1, 2]}}, seed = 1\n')
        assert main(["run", "k.fg", "-o", "k.csv"]) == 0 and "BIC prefers K = 2" in capsys.readouterr().out
        assert list(pd.read_csv("k.csv").parameters) == [2, 7]
        assert run("learn line.fg --fixed b=0 -o flat.fgm") == 0
        assert run("compare flat.fgm line.fg line.csv --bootstrap 9 --seed 1 -o two.csv") == 0
        assert 0.1 <= pd.read_csv("two.csv").p[1] <= 1
        assert pd.read_csv("two.csv")[["model", "parameters"]].values.tolist() == [["flat.fgm", 2], ["line.fg", 3]]

    @pytest.mark.parametrize(
        ("words", "message"),
        [
            ("compare hmm.fg rows.csv --set K=3..1", "combinations"),
            ("compare hmm.fg rows.csv --set K=1..2.5", "whole numbers"),
            ("compare hmm.fg line.fg --set K=1", "no examples"),
            ("summary line.fg --over dose=1", "there is none"),
            ("summary line.fg --level 2", "between 0 and 1"),
            ("simulate line.fg -o line.csv", "line.csv"),
        ],
    )
    def test_wrong_usage(self, words, message, capsys):
        assert run(words) == 2 and message in capsys.readouterr().err


def test_censored_examples_are_not_drawn_anew_under_their_old_marks():
    text = "data alive: bool\nvar weeks: real\n"
    text += "factor: weeks ~ right_censored(exponential(2)) if alive else exponential(2)"
    model, rows = fgc.compile(text), {"alive": [True, False] * 1000, "weeks": [0.1] * 2000}
    with pytest.raises(fgc.ModelError, match="comes to be censored"):
        model.simulate(rows, seed=1)
    with pytest.warns(fgc.ModelWarning, match="true values"):
        drawn = model.simulate(rows, seed=1, complete=True)["weeks"]
    assert stats.kstest(drawn, stats.expon(scale=0.5).cdf).pvalue > 0.01
