"""`demur slide`: tile decisions for a slide, or a score table from annotated slides."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import click

from demur.cli import options
from demur.cli.progress import show_progress

SCORES_FILE = "scores.csv"


@click.command()
@click.argument(
    "slide_paths", metavar="SLIDE...", nargs=-1, required=True, type=options.EXISTING_PATH
)
@click.option(
    "--out",
    "output_directory",
    type=options.OUTPUT_DIRECTORY,
    required=True,
    help="The output directory.",
)
@click.option("--overwrite", is_flag=True, help="Replace earlier results in that directory.")
@options.model
@click.option(
    "--certificate",
    "certificate_path",
    type=options.EXISTING_FILE,
    help="The certificate to apply; with --annotations, only its out-of-distribution check.  "
    "[default: certificate.json in the model directory; with --annotations, none]",
)
@click.option("--policy", "policy_name", help="One of the certificate's policies.")
@click.option("--spacing", "spacing_um_px", type=float, help="Override the slide's µm/px.")
@click.option(
    "--annotations",
    "annotation_paths",
    type=options.EXISTING_PATH,
    multiple=True,
    help="QuPath GeoJSON, once for each slide; or one directory with NAME.geojson for slide NAME. "
    f"Writes {SCORES_FILE} for `demur calibrate`.",
)
@click.option(
    "--class",
    "class_mappings",
    metavar="NAME=LABEL",
    multiple=True,
    help="The model's label for a class of annotations.",
)
@click.option(
    "--unannotated",
    "unannotated_label",
    metavar="LABEL",
    help="The label of tissue outside all annotations.",
)
@options.device
@options.as_json
def command(
    slide_paths: tuple[Path, ...],
    output_directory: Path,
    overwrite: bool,
    model_directory: Path | None,
    certificate_path: Path | None,
    policy_name: str | None,
    spacing_um_px: float | None,
    annotation_paths: tuple[Path, ...],
    class_mappings: tuple[str, ...],
    unannotated_label: str | None,
    device: str,
    as_json: bool,
) -> None:
    """Classify each tile of a whole slide. Writes an overlay, GeoJSON for QuPath, and a table.

    With --annotations, score annotated slides for calibration instead.

    \b
    Examples:
      demur slide case.svs --out case
      demur slide slides/*.svs --annotations outlines --unannotated non-tumor --out tiles
    """
    if annotation_paths and policy_name:
        raise click.UsageError("--annotations only scores: it takes no --policy")
    if not annotation_paths and (len(slide_paths) > 1 or class_mappings or unannotated_label):
        raise click.UsageError("several slides, --class and --unannotated need --annotations")
    if not all("=" in mapping for mapping in class_mappings):
        raise click.BadParameter("expected NAME=LABEL", param_hint="--class")

    from demur_calibration.certificate import Certificate
    from demur_calibration.decision import validate_certificate_for_model
    from demur_calibration.reporting.text import DRIFT_WARNING
    from demur_calibration.tables.writers import write_table
    from demur_scoring.cpu_count import get_available_cpu_count
    from demur_scoring.model.artifact import BUNDLED_MODEL_DIRECTORY, CERTIFICATE_FILE, Model
    from demur_scoring.scorer import Scorer
    from demur_scoring.slides.annotated_scores import pair_annotations, score_annotated_slides
    from demur_service.pipelines.slide import RESULT_FILES, predict_slide

    file_names = [SCORES_FILE] if annotation_paths else RESULT_FILES
    if not overwrite and any((output_directory / name).exists() for name in file_names):
        raise click.UsageError(
            f"{output_directory} contains earlier results; choose another directory, or --overwrite"
        )
    click.get_current_context().with_resource(_create_output_directory(output_directory))
    model = Model.load(model_directory or BUNDLED_MODEL_DIRECTORY)
    ood_check = None
    if annotation_paths and certificate_path:
        certificate = validate_certificate_for_model(model, Certificate.load(certificate_path))
        ood_check = certificate.ood_check
    certificate_path = certificate_path or model.directory / CERTIFICATE_FILE
    if not annotation_paths and not certificate_path.exists():
        raise click.UsageError("the model directory has no certificate.json; give --certificate")
    scorer = Scorer(model, device, get_available_cpu_count())
    with _show_stage_progress() as on_progress:
        if annotation_paths:
            scores = score_annotated_slides(
                pair_annotations(slide_paths, annotation_paths),
                scorer.with_ood_check(ood_check),
                dict(mapping.rsplit("=", 1) for mapping in class_mappings),
                unannotated_label,
                spacing_um_px,
                on_progress,
            )
            write_table(scores.table, output_directory / SCORES_FILE)
            summary = scores.summary
        else:
            certificate = Certificate.load(certificate_path)
            result = predict_slide(
                slide_paths[0], scorer, certificate, policy_name, spacing_um_px, on_progress
            )
            result.save(output_directory)
            summary = result.summary
            if result.has_drift_warning:
                click.echo(DRIFT_WARNING, err=True)
    click.echo(json.dumps(summary) if as_json else _format_summary(summary))


@contextmanager
def _create_output_directory(path: Path) -> Iterator[None]:
    """Create `path` before the slow work, and afterwards remove what was created if it is empty."""
    created = [directory for directory in (path, *path.parents) if not directory.exists()]
    path.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        with suppress(OSError):
            for directory in created:
                directory.rmdir()


def _format_summary(summary: dict[str, Any]) -> str:
    counts = ", ".join(f"{count:,} {name}" for name, count in summary["tiles"].items())
    return "\n".join([f"Tiles: {counts}", *summary["notes"]])


@contextmanager
def _show_stage_progress() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a progress callback that starts a new bar whenever the stage changes."""
    with ExitStack() as stack:
        bars: dict[str, Callable[[int, int], None]] = {}

        def on_progress(stage: str, completed_count: int, total_count: int) -> None:
            if stage not in bars:
                stack.close()
                bars.clear()
                bars[stage] = stack.enter_context(show_progress(stage, "tile"))
            bars[stage](completed_count, total_count)

        yield on_progress
