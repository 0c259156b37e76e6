"""Resolve the options --scores, --images and --model to labelled scores."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from demur.cli.progress import show_progress
from demur.cli.reasons import print_rejection_counts

if TYPE_CHECKING:
    from demur_calibration.certificate import Certificate
    from demur_calibration.options import CalibrationOptions
    from demur_calibration.tables.column_mapping import ColumnMapping
    from demur_calibration.tables.image_manifest import TableValidator
    from demur_core.ood_check import OodCheck
    from demur_service.pipelines.calibration import LabelledScores


def read_scores(
    scores: Path | None,
    images: Path | None,
    model_directory: Path | None,
    device: str,
    columns: ColumnMapping,
    labels: tuple[str, str] | None = None,
    validate_labels: TableValidator | None = None,
    ood_check: OodCheck | None = None,
) -> LabelledScores:
    """Read the table `scores`, or score `images` with the given or the bundled model.

    Args:
        columns: The names of the score columns of `scores`.
        labels: The class names of `scores`, used if there is no `model_directory`.
        validate_labels: Called on the label table of `images` before any image is scored.
        ood_check: A certificate's check, under which `images` are scored.

    Raises:
        click.UsageError: Both or neither of `scores` and `images` are given.
        BadInput: The table or the model is invalid.
    """
    from demur_calibration.tables.image_manifest import score_labelled_images
    from demur_scoring.model.artifact import BUNDLED_MODEL_DIRECTORY, Model
    from demur_service.pipelines.calibration import LabelledScores, load_scores

    if scores and not images:
        return load_scores(
            scores, Model.load(model_directory) if model_directory else None, labels, columns
        )
    if not images or scores:
        raise click.UsageError("give either --scores or --images")
    from demur_scoring.file_scorer import FileScorer

    scorer = FileScorer(Model.load(model_directory or BUNDLED_MODEL_DIRECTORY), device, ood_check)
    with show_progress("Scoring") as on_progress:
        table = score_labelled_images(images, scorer, on_progress, validate_labels)
    print_rejection_counts(table.reason_counts, len(table))
    return LabelledScores(table, scorer.model)


def read_calibration_scores(
    scores: Path | None,
    images: Path | None,
    model_directory: Path | None,
    device: str,
    labels: tuple[str, str] | None,
    options: CalibrationOptions,
    certificate_path: Path | None,
    columns: ColumnMapping,
) -> LabelledScores:
    """Like `read_scores`, but with the out-of-distribution check that the certificate will have.

    For `images` it is fitted on a part of them. A table keeps the check that scored it.

    Args:
        certificate_path: The certificate whose check scored the table. Default: that in the
            model's directory.
    """
    from demur_calibration.certificate import Certificate
    from demur_core.ood_check import is_calibration_check
    from demur_scoring.model.artifact import BUNDLED_MODEL_DIRECTORY, CERTIFICATE_FILE, Model
    from demur_service.pipelines.calibration import LabelledScores, score_for_calibration

    if images and certificate_path:
        raise click.UsageError("--certificate goes with --scores: --images fits a new check")
    if images and not scores:
        from demur_scoring.file_scorer import FileScorer

        scorer = FileScorer(Model.load(model_directory or BUNDLED_MODEL_DIRECTORY), device)
        with show_progress("Scoring") as on_progress:
            table, model = score_for_calibration(images, scorer, options, on_progress)
        print_rejection_counts(table.reason_counts, len(table))
        return LabelledScores(table, model)
    table, model = read_scores(scores, images, model_directory, device, columns, labels)
    if certificate_path:
        table = table.with_ood_check(Certificate.load(certificate_path).ood_check)
    elif model and is_calibration_check(table.ood_check_id):
        path = model.directory / CERTIFICATE_FILE
        if path.exists() and (own := Certificate.load(path)).ood_check_id == table.ood_check_id:
            table = table.with_ood_check(own.ood_check)
    return LabelledScores(table, model)


def read_scores_for_certificate(
    certificate: Certificate,
    scores: Path | None,
    images: Path | None,
    model_directory: Path | None,
    device: str,
    columns: ColumnMapping,
    validate_labels: TableValidator | None = None,
) -> LabelledScores:
    """Like `read_scores`, but first reject a model other than that of `certificate`."""
    from demur_calibration.evaluation_data import check_same_model
    from demur_scoring.model.artifact import BUNDLED_MODEL_DIRECTORY, Model

    if images and not (certificate.model or model_directory):
        raise click.UsageError("the certificate names no model: give --model, or --scores")
    if images or model_directory:
        model = Model.load(model_directory or BUNDLED_MODEL_DIRECTORY)
        check_same_model(certificate, model.fingerprint)
    return read_scores(
        scores,
        images,
        model_directory,
        device,
        columns,
        certificate.labels,
        validate_labels,
        certificate.ood_check,
    )
