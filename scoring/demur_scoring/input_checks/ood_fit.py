"""Fitting an out-of-distribution check to embeddings. It needs no labels."""

import warnings
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.vq import kmeans2

from demur_core.ood_check import OodCheck
from demur_scoring.input_checks.ood_detector import OodDetector, encode_array

MIN_OOD_FIT_IMAGE_COUNT = 60
MAX_OOD_FIT_IMAGE_COUNT = 2000
"""Callers fit on a random sample of this size, since more images change little."""

REJECTED_FRACTION = 0.015
"""The fraction of new images of the same population that lie beyond the limit."""

_FOLD_COUNT = 10
_MIN_GROUP_COUNT = 3
# One Gaussian over several tissues also covers the space between them, where shifted images lie.
_MAX_CLUSTER_COUNT = 6
_IMAGES_PER_CLUSTER = 100
# The weight, in images, of the pooled covariance in that of each cluster.
_POOLED_COVARIANCE_WEIGHT = 30
_MIN_SHRINKAGE = 1e-3
# Relative to the mean magnitude of a feature. Rounding errors must not count as a distance.
_MIN_RELATIVE_STD = 1e-3


def fit_ood_check(
    embeddings: NDArray[np.floating[Any]],
    reference: NDArray[np.floating[Any]],
    source: Literal["training", "calibration"],
    groups: NDArray[Any] | None = None,
) -> OodCheck | None:
    """Fit clusters to `embeddings`, and set the limit by cross-validation.

    Args:
        embeddings: Shape (N, F): those of images that passed the pixel checks.
        reference: Shape (F,): `Scorer.compute_reference_embedding()`.
        source: Where the images come from.
        groups: The patient or slide of each image. No group is divided between folds, so the
            limit holds for new groups.

    Returns:
        None if there are fewer than `MIN_OOD_FIT_IMAGE_COUNT` distinct embeddings.
    """
    samples, rows = np.unique(embeddings.astype(np.float64), axis=0, return_index=True)
    if len(samples) < MIN_OOD_FIT_IMAGE_COUNT:
        return None
    folds = _assign_folds(np.arange(len(rows)) if groups is None else groups[rows])
    # Every fold uses the hyperparameters of the final fit, so that their distances are comparable.
    fit_clusters = partial(
        _fit_clusters,
        cluster_count=min(max(len(samples) // _IMAGES_PER_CLUSTER, 1), _MAX_CLUSTER_COUNT),
        shrinkage=max(_MIN_SHRINKAGE, (samples.shape[1] / len(samples)) ** 2 / 40),
    )
    held_out_distances = [
        fit_clusters(samples[folds != fold]).compute_distances(samples[folds == fold])
        for fold in np.unique(folds)
    ]
    limit = np.quantile(np.concatenate(held_out_distances), 1 - REJECTED_FRACTION, method="weibull")
    detector = fit_clusters(samples)
    cluster_count, width = detector.centres.shape
    return OodCheck(
        source=source,
        image_count=len(samples),
        cluster_count=cluster_count,
        width=width,
        centres=encode_array(detector.centres),
        whitening=encode_array(detector.whitening[:, *np.tril_indices(width)] / limit),
        reference=encode_array(reference),
    )


def _assign_folds(groups: NDArray[Any]) -> NDArray[np.intp]:
    """Assign groups to folds at random; or images, if one group holds nearly all of them."""
    _, indices, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) < _MIN_GROUP_COUNT or len(groups) - sizes.max() < MIN_OOD_FIT_IMAGE_COUNT // 2:
        indices = np.arange(len(groups))
    return np.random.default_rng(0).permutation(int(indices.max()) + 1)[indices] % _FOLD_COUNT


def _fit_clusters(
    samples: NDArray[np.float64], cluster_count: int, shrinkage: float
) -> OodDetector:
    """Run k-means on standardised `samples`, and estimate a shrunk covariance for each cluster."""
    sample_count, width = samples.shape
    scale = samples.std(axis=0) + _MIN_RELATIVE_STD * np.abs(samples).mean()
    standardized = samples / scale
    with warnings.catch_warnings(action="ignore"):  # An empty cluster is dropped below.
        _, labels = kmeans2(standardized, cluster_count, minit="++", rng=np.random.default_rng(0))
    clusters = [standardized[labels == label] for label in np.unique(labels)]
    centres = np.array([cluster.mean(axis=0) for cluster in clusters])
    residuals = [cluster - centre for cluster, centre in zip(clusters, centres, strict=True)]
    scatters = np.array([residual.T @ residual for residual in residuals])
    sizes = np.array([len(cluster) for cluster in clusters])[:, None, None]
    pooled = scatters.sum(axis=0) / sample_count
    weight = _POOLED_COVARIANCE_WEIGHT
    covariances = (scatters + weight * pooled) / (sizes + weight) + shrinkage * np.eye(width)
    return OodDetector(centres * scale, np.linalg.inv(np.linalg.cholesky(covariances)) / scale)
