"""Factories of models and certificates with chosen thresholds, for tests of serving."""

from dataclasses import dataclass
from pathlib import Path

from demur_calibration.certificate import Certificate
from demur_scoring.model.artifact import Model
from tests.support.models import LABELS, make_model


def make_certificate(fingerprint, threshold=0.9, **fields):
    """The policy `default` has `threshold`; the policy `everything` accepts every score."""

    def make_policy(negative, positive, bounds):
        cells = ("tn", "fp", "fn", "tp", "abstained_negative", "abstained_positive")
        return {
            "thresholds": {"negative": negative, "positive": positive},
            "bounds": bounds,
            "counts": dict(zip(cells, (600, 1, 1, 300, 49, 49), strict=True)),
            "delta": 0.005,
            "unit": "image",
        }

    defaults = {
        "policies": {
            "default": make_policy(threshold, threshold - 0.05, {"fnr": {"at_most": 0.05}}),
            "everything": make_policy("all", "all", {"ppv": {"at_least": 0.8}}),
        },
        "delta": 0.005,
        "delta_spent": {"total": 0.01, "attempts": 2},
        "method": "demur",
        "method_revision": 1,
        "seed": 0,
        "kind": "softmax",
        "unit": "image",
        "population": "made-up tiles",
        "demonstration": False,
        "model": fingerprint,
        "labels": LABELS,
        "data": {
            "hash": "0" * 64,
            "cases": 1000,
            "positives": 350,
            "units": 1000,
            "turned_away": 0,
        },
    }
    return Certificate.issue(**defaults | fields)


@dataclass(frozen=True)
class CertifiedModel:
    model: Model
    certificate: Certificate
    certificate_path: Path

    @property
    def settings(self):
        """For `Server(directory, **certified.settings)`."""
        return {"model": self.model.directory, "certificate": self.certificate_path}


def make_certified_model(directory, seed=0, spacing_um_px=None, **fields):
    model = make_model(Path(directory) / "model", seed, spacing_um_px=spacing_um_px)
    certificate = make_certificate(model.fingerprint, **fields)
    certificate.save(path := Path(directory) / "certificate.json")
    return CertifiedModel(model, certificate, path)
