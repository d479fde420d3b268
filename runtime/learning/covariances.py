"""Free coordinates for covariance matrices: S = U D U', with U unit lower triangular and D diagonal (Pourahmadi, 1999).

The place of a diagonal entry holds log D, the log variance given the earlier entries. The others hold those of U.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fgc.base.arrays import Flags, Integers, Reals

_SINGULAR = 1e-13  # the share of a variance that the earlier entries leave unexplained


def factors(matrices: Reals) -> tuple[Reals, Reals]:
    """(U, the diagonal of D). A matrix is positive definite just if the latter is above 0."""
    rest, side = np.array(matrices, np.float64), matrices.shape[-1]
    u, d = np.zeros_like(rest), np.zeros(rest.shape[:-1])
    with np.errstate(all="ignore"):
        for k in range(side):
            d[..., k], u[..., k:, k] = rest[..., k, k], rest[..., k:, k] / rest[..., k, k, None]
            rest[..., k:, k:] -= u[..., k:, k, None] * rest[..., None, k, k:]
    return u, d


@dataclass(frozen=True, eq=False)
class Covariances:
    """`places` [matrices, side, side] are symmetric. Each method writes its own places of `out`, and no others."""

    places: Integers

    @staticmethod
    def of(places: Integers) -> Covariances:
        """The covariance matrices at those places, which are in a weight's shape."""
        return Covariances(places.reshape(-1, *places.shape[-2:]))

    @property
    def diagonal(self) -> Integers:
        return self.places.diagonal(0, 1, 2)

    def are_singular(self, w: Reals) -> Flags:
        return np.asarray(~(factors(w[self.places])[1] > _SINGULAR * abs(w[self.diagonal])).all(axis=1))

    def declared(self, x: Reals, out: Reals) -> None:
        u, d = self._factors(x)
        self._write(u * d @ u.mT, out)

    def free(self, w: Reals, out: Reals) -> None:
        u, d = factors(w[self.places])
        self._write(np.nan_to_num(u), out, np.log(np.fmax(d, 1e-300)))

    def push(self, x: Reals, directions: Reals, out: Reals) -> None:
        """dS = dU D U' + U dD U' + U D dU'"""
        (u, d), (du, rate) = self._factors(x), self._parts(directions)
        half = (du + u * rate / 2) * d @ u.mT
        self._write(half + half.mT, out)

    def pull(self, x: Reals, gradients: Reals, out: Reals) -> None:
        """Pulls gradients back to the factors U and D.

        With G the symmetric matrix of the gradient, that in U is 2 G U D, and that in log D is diag(U' G U D).
        """
        (u, d), both = self._factors(x), gradients[..., self.places]
        found = both * (1 + np.eye(both.shape[-1])) @ (u * d)
        self._write(found, out, (u * found).sum(axis=-2) / 2)

    def curve(self, x: Reals, gradient: Reals, directions: Reals, out: Reals) -> None:
        """The derivative of `pull` along the directions. G is recovered from the gradient in x, through U' G U."""
        (u, d), (du, rate), (in_u, in_d) = self._factors(x), self._parts(directions), self._parts(gradient)
        inner, inverse = np.tril(u.mT @ in_u, -1) / d, np.linalg.inv(u)
        twice = inverse.mT @ (inner + inner.mT + 2 * np.eye(u.shape[-1]) * in_d / d) @ inverse
        found = twice @ ((du + u * rate) * d)
        self._write(found, out, (u * found + du * (twice @ (u * d))).sum(axis=-2) / 2)

    @property
    def jacobian(self) -> Reals:
        """The log Jacobian of the map is the sum of these times x at the `diagonal`."""
        return np.arange(self.places.shape[-1], 0.0, -1)

    def _parts(self, x: Reals) -> tuple[Reals, Reals]:
        """(what lies below the diagonals, those as rows)."""
        return np.tril(x[..., self.places], -1), x[..., self.diagonal[:, None]]

    def _factors(self, x: Reals) -> tuple[Reals, Reals]:
        below, logs = self._parts(x)
        return below + np.eye(below.shape[-1]), np.exp(logs)

    def _write(self, matrices: Reals, out: Reals, diagonal: Reals | None = None) -> None:
        i, j = np.tril_indices(self.places.shape[-1])
        out[..., self.places[:, i, j]] = matrices[..., i, j]
        if diagonal is not None:
            out[..., self.diagonal] = diagonal
