"""The distance of an embedding from the clusters of an `OodCheck`."""

import base64
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from demur_core.ood_check import OodCheck

_DISTANCE_DECIMALS = 6


@dataclass(frozen=True, eq=False)
class OodDetector:
    """A mixture of Gaussians.

    Attributes:
        centres: Shape (K, F).
        whitening: Shape (K, F, F): the inverse Cholesky factor of each cluster's covariance.
    """

    centres: NDArray[np.float64]
    whitening: NDArray[np.float64]

    @classmethod
    def from_check(cls, check: OodCheck) -> Self:
        """Decode `check`. The distances of the result are multiples of its limit."""
        whitening = np.zeros((check.cluster_count, check.width, check.width))
        triangles = decode_array(check.whitening).reshape(check.cluster_count, -1)
        whitening[:, *np.tril_indices(check.width)] = triangles
        return cls(decode_array(check.centres).reshape(check.cluster_count, -1), whitening)

    def compute_distances(self, embeddings: NDArray[np.floating[Any]]) -> NDArray[np.float64]:
        """Return the Mahalanobis distance from each row of `embeddings` to its nearest cluster."""
        whitened = (embeddings - self.centres[:, None]) @ self.whitening.mT
        distances: NDArray[np.float64] = np.sqrt(np.vecdot(whitened, whitened).min(axis=0))
        # The last digits depend on the number of rows, and `demur verify` compares exactly.
        return distances.round(_DISTANCE_DECIMALS)


def encode_array(array: NDArray[np.floating[Any]]) -> str:
    """Return `array` in the form in which an `OodCheck` stores it."""
    return base64.b64encode(array.astype("<f4").tobytes()).decode()


def decode_array(text: str) -> NDArray[np.float64]:
    """Invert `encode_array`. The result is flat."""
    return np.frombuffer(base64.b64decode(text), "<f4").astype(np.float64)
