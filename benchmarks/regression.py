"""A multinomial logit of the 1996 American National Election Study, with standard errors, beside statsmodels."""

import numpy as np
import pandas as pd
import statsmodels.api as sm
from harness import MODELS, best, one_core, row

import fgc

COLUMNS = ["logpopul", "selfLR", "age", "educ", "income"]


def main():
    model, survey = fgc.load(MODELS / "anes96.fg"), sm.datasets.anes96.load_pandas().data.astype({"PID": int})
    copies = pd.concat([survey] * 100, ignore_index=True)
    copies[COLUMNS] += np.random.default_rng(0).normal(0, 0.1, copies[COLUMNS].shape)
    for table, target in ((survey, 1), (copies, 3)):

        def ours(table=table):
            return model.fit(table).summary(table).log_likelihood

        def theirs(table=table):
            fitted = sm.MNLogit(table["PID"], sm.add_constant(table[COLUMNS])).fit(disp=0)
            return fitted.bse.shape and fitted.llf

        np.testing.assert_allclose(ours(), theirs(), rtol=1e-9)
        with one_core():
            mine, peer = best(ours, theirs, repeats=3)
        note = f"{mine * 1e3:.0f} ms against {peer * 1e3:.0f}"
        row(f"{len(table):,} rows: fit and summary, over statsmodels", peer / mine, target, note)


if __name__ == "__main__":
    main()
