"""Exports the images that were sampled for audit as a score table for recalibration."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from demur_calibration.certificate import Certificate
from demur_core.constants import ASSUMED_LABEL_COLUMN
from demur_core.errors import ConflictError
from demur_core.score import UNFAMILIAR
from demur_service.schemas.decisions import DecisionAuditRecord
from demur_service.storage.audit_samples import SampledImage, iter_sampled_images
from demur_service.storage.database import Database


def export_sampled_scores(
    database: Database,
    deployment: str,
    certificates: Sequence[Certificate],
    since: str,
    until: str,
    unlabelled_as_wrong: bool,
) -> bytes:
    """Build a CSV table of every closed unit that began in a period.

    Args:
        database: The service's database.
        deployment: The deployment whose decisions are included.
        certificates: The certificates whose decisions are included. They have one model and one
            out-of-distribution check.
        since: The start of the period, as a stored timestamp.
        until: Its exclusive end.
        unlabelled_as_wrong: Give images without a known label the class that was not predicted.

    Raises:
        ConflictError: No unit was sampled, or a label is missing without `unlabelled_as_wrong`.
    """
    certificate_ids = [certificate.id for certificate in certificates]
    images: list[SampledImage] = []
    distances: dict[str, float | None] = {}
    reasons: dict[str, str] = {}
    with database.read() as connection:
        for image, body in iter_sampled_images(
            connection, deployment, certificate_ids, since, until
        ):
            record = DecisionAuditRecord.model_validate_json(body)
            images.append(image)
            distances[image.id] = record.ood_distance
            if image.y_pred is None:
                reasons[image.id] = UNFAMILIAR if record.is_unfamiliar else "turned_away"
    images = _deduplicate(images)
    if not images:
        detail = "No sampled image, or closed group, of this model began in this period."
        raise ConflictError(detail, code="nothing_drawn")
    y_true = [image.label.truth if image.label else None for image in images]
    if None in y_true and not unlabelled_as_wrong:
        raise ConflictError(
            f"{y_true.count(None)} of the {len(images)} sampled images have no known label, the "
            f"first from {images[y_true.index(None)].at}. Omitting them would bias the table: "
            "label them, or count them against the model with unlabelled_as_wrong=true.",
            code="labels_missing",
        )
    columns: dict[str, Sequence[object]] = {
        "y_true": [
            int(image.y_pred == 0) if label is None else label
            for image, label in zip(images, y_true, strict=True)
        ],
        "y_pred": [image.y_pred for image in images],
        "confidence": [image.confidence for image in images],
        "reason": [reasons.get(image.id) for image in images],
        "model": [certificates[0].model] * len(images),
        "kind": [certificates[0].kind] * len(images),
        "decision": [image.id for image in images],
    }
    if check_id := certificates[0].ood_check_id:
        columns["ood_check"] = [check_id] * len(images)
        columns["ood_distance"] = [distances[image.id] for image in images]
    if None in y_true:
        columns[ASSUMED_LABEL_COLUMN] = ["wrong" if label is None else None for label in y_true]
    if any(image.is_grouped for image in images):
        columns["patient"] = [image.unit for image in images]
    subgroups = [image.label.subgroups if image.label else {} for image in images]
    for name in sorted({name for values in subgroups for name in values} - columns.keys()):
        columns[name] = [values.get(name) for values in subgroups]
    return _encode_csv(columns)


def _deduplicate(images: Sequence[SampledImage]) -> list[SampledImage]:
    """One row for an image that was sent under several policies: the first with a label."""
    by_key: dict[str, SampledImage] = {}
    for image in images:
        if image.image not in by_key or not by_key[image.image].label:
            by_key[image.image] = image
    return list(by_key.values())


def _encode_csv(columns: Mapping[str, Sequence[object]]) -> bytes:
    import polars as pl  # A large import that nothing else in a worker needs.

    from demur_calibration.tables.writers import write_table

    with tempfile.TemporaryDirectory() as directory:
        write_table(pl.DataFrame(columns), path := Path(directory, "scores.csv"))
        return path.read_bytes()
