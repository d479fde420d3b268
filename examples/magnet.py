"""The Ising model on a 10 x 10 grid orders as its coupling passes about 0.44. A new constant compiles nothing."""

import fgc

ISING = """
import grids
const J = 0.0
var s[10, 10]: {-1, 1}
ising(s, J)
"""

for coupling in (0.2, 0.35, 0.5, 0.65):
    posterior = fgc.compile(ISING, consts={"J": coupling}).given()
    far = posterior.expect("s[2, 2] * s[7, 7]")
    print(f"{far.value:.3f} is the correlation of two distant spins at J = {coupling} [{far.report}]")
