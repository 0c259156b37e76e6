"""Verification of a certificate by recomputing it from its calibration data."""

from pathlib import Path

from demur_calibration.calibrate import find_dataset_policy, get_tiler
from demur_calibration.certificate import Certificate
from demur_calibration.dataset import CalibrationDataset, build_dataset
from demur_calibration.metrics import METRICS
from demur_calibration.policy import Policy
from demur_calibration.search.method import METHOD_REVISION, Method
from demur_calibration.tables.image_manifest import ScoringModel
from demur_calibration.tables.score_table import ScoreTable
from demur_calibration.targets import PolicySpec
from demur_core.errors import CertificateIntegrityError, CheckFailed
from demur_core.score import DEFAULT_LABELS


def load_verified_certificate(path: Path) -> Certificate:
    """Like `Certificate.load`, but raises CheckFailed if the id does not match the content."""
    try:
        return Certificate.load(path)
    except CertificateIntegrityError as error:
        raise CheckFailed(str(error)) from error


def verify_certificate(
    certificate: Certificate, table: ScoreTable, model: ScoringModel | None = None
) -> None:
    """Check that calibrating on `table` reproduces `certificate`.

    This also detects an edit whose id was recomputed. The population text, the demonstration mark
    and earlier attempts cannot be checked against data: only the id covers them.

    Args:
        certificate: The certificate to check.
        table: Its calibration data.
        model: If given, the class names and the training images are checked too.

    Raises:
        CheckFailed: A field differs, or the certificate is of a later revision of the method.
    """
    if certificate.method_revision > METHOD_REVISION:
        raise CheckFailed(
            f"the certificate was made by revision {certificate.method_revision} of the method, "
            f"and this release has revision {METHOD_REVISION}: recompute it with its own release"
        )
    recorded = certificate.data
    _check_equal("the model", certificate.model, table.model)
    _check_equal("the kind of confidence", certificate.kind, table.kind or certificate.kind)
    _check_equal("the tiler", certificate.tiler, get_tiler(table))
    table = table.with_ood_check(certificate.ood_check)
    _check_equal("the out-of-distribution check", certificate.ood_check_id, table.ood_check_id)
    dataset = build_dataset(
        table,
        certificate.kind,
        recorded.group_column,
        "image",
        recorded.subgroup_columns,
        model,
        allow_partial_labels=True,
        site_column=recorded.site_column,
    )
    if dataset.data.hash != recorded.hash:
        raise CheckFailed("this is not the data that the certificate was made from")
    for name, value in dataset.data:
        if name in ("image_fingerprints", "score_sketch"):  # Release 0.1.0 wrote neither.
            if getattr(recorded, name) not in (None, value):
                raise CheckFailed(f"data.{name} does not match the table")
        elif name != "training_overlap_checked":  # It depends on whether a model was given.
            _check_equal(f"data.{name}", getattr(recorded, name), value)
    _check_equal("the unit", certificate.unit, dataset.unit)
    if model and certificate.labels != DEFAULT_LABELS:
        _check_equal("the labels", certificate.labels, tuple(model.labels))
    verify_policies(certificate, dataset)


def verify_policies(certificate: Certificate, dataset: CalibrationDataset) -> None:
    """Raise CheckFailed unless calibrating on `dataset` gives each policy of `certificate`."""
    method = Method(
        certificate.method, certificate.delta, certificate.seed, certificate.method_revision
    )
    for name, policy in certificate.policies.items():
        recomputed = find_dataset_policy(dataset, _to_policy_spec(policy), method)
        if recomputed is None:
            raise CheckFailed(f"the data do not prove the bounds of the policy {name}")
        for field_name, value in recomputed:
            _check_equal(f"{field_name} of the policy {name}", getattr(policy, field_name), value)
    own_delta = sum(policy.delta for policy in certificate.policies.values())
    if certificate.delta_spent.total < round(own_delta, 12):
        raise CheckFailed("the δ spent is less than that of the certificate's own policies")


def _to_policy_spec(policy: Policy) -> PolicySpec:
    targets = tuple(target for target in policy.targets if target.metric.name != policy.best)
    return PolicySpec(targets, METRICS[policy.best] if policy.best else None)


def _check_equal(description: str, stated: object, recomputed: object) -> None:
    if stated != recomputed:
        raise CheckFailed(
            f"{description}: the certificate says {stated!r}, but the data give {recomputed!r}"
        )
