"""One model and three methods: a graph cut, Gibbs sampling and mean field."""

from pathlib import Path

import numpy as np
from PIL import Image

import fgc

HERE = Path(__file__).parent
clean, noisy = (np.array(Image.open(HERE / "data" / f"shapes_{kind}.png")) for kind in ("clean", "noisy"))
posterior = fgc.load(HERE / "denoise.fg").given(noisy=noisy)
print(f"{(noisy != clean).sum()} pixels are wrong in the noisy picture")

cut = posterior.map(method="graphcut")
print(f"{(cut['y'] != clean).sum()} after {cut.report}")
for method in ("gibbs", "meanfield"):
    marginals = posterior.marginals(method=method, time=1, seed=1)
    print(f"{((marginals['y'][..., 1] > 0.5) != clean).sum()} after {marginals.report}")
