"""Compare the decisions of the CPU and the GPU. Exits with 1 if any differs.

    python -m benchmarks.device_agreement IMAGE_DIRECTORY [--model DIRECTORY]

The model directory must contain its certificate.json.
"""

from pathlib import Path

import click

from demur_calibration.certificate import Certificate
from demur_calibration.decision import decide
from demur_scoring.file_scorer import FileScorer
from demur_scoring.model.artifact import BUNDLED_MODEL_DIRECTORY, CERTIFICATE_FILE, Model


@click.command(help=__doc__)
@click.argument("image_directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--model", "model_directory", default=BUNDLED_MODEL_DIRECTORY, type=click.Path(path_type=Path)
)
def main(image_directory: Path, model_directory: Path) -> None:
    model = Model.load(model_directory)
    certificate = Certificate.load(model_directory / CERTIFICATE_FILE)
    paths = sorted(path for path in image_directory.rglob("*") if path.is_file())
    scores = [FileScorer(model, device).score_files(paths) for device in ("cpu", "cuda")]
    pairs = [(cpu, gpu) for cpu, gpu in zip(*scores, strict=True) if not cpu.reason]
    max_difference = max(abs(cpu.confidence - gpu.confidence) for cpu, gpu in pairs)
    mismatch_count = sum(
        decide(cpu, certificate).decision != decide(gpu, certificate).decision for cpu, gpu in pairs
    )
    click.echo(
        f"{mismatch_count} of {len(pairs)} decisions differ; "
        f"confidences differ by at most {max_difference:.1e}"
    )
    raise SystemExit(bool(mismatch_count))


if __name__ == "__main__":
    main()
