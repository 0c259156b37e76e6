"""Whether the bounds that responses show hold on held-out tiles under domain shift.

    python benchmarks/domain_shift.py DATA [MODEL]

DATA contains `kather-2016/` (labelled.csv) and `other-site/`. MODEL is a directory from
`demur train`, by default the bundled one. The tiles are those that it neither trained nor
calibrated on.
"""

import io
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter
from scipy.stats import binomtest

from demur_calibration.certificate import Certificate
from demur_calibration.monitoring.drift_test import iter_drift_statuses
from demur_calibration.tables.image_manifest import read_labelled_images
from demur_calibration.tables.score_table import read_score_table
from demur_core.score import Score
from demur_scoring.cpu_count import get_available_cpu_count
from demur_scoring.images.decode import decode_image
from demur_scoring.images.image import DecodedImage, Pixels, compute_image_hash
from demur_scoring.model.artifact import BUNDLED_MODEL_DIRECTORY, CERTIFICATE_FILE, Model
from demur_scoring.scorer import Scorer

STREAM_LENGTH = 2000
STREAM_COUNT = 21
CLASS_BY_METRIC = {"fnr": 1, "fpr": 0}
# The RGB optical densities of haematoxylin, eosin and DAB (Ruifrok and Johnston, 2001).
STAIN_VECTORS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])


def to_pixels(values: NDArray[np.float64]) -> Pixels:
    return np.clip(values.round(), 0, 255).astype(np.uint8)


def scale_stains(haematoxylin: float, eosin: float, residual: float, tile: Pixels) -> Pixels:
    """Multiply the optical density of each stain, by colour deconvolution."""
    densities = -np.log((tile + 1.0) / 256) @ np.linalg.inv(STAIN_VECTORS)
    return to_pixels(256 * np.exp(-densities * [haematoxylin, eosin, residual] @ STAIN_VECTORS) - 1)


def magnify(factor: float, tile: Pixels) -> Pixels:
    """Zoom about the centre. A wider field of view is filled with reflections of the tile."""
    side_px = len(tile)
    field = Image.fromarray(np.pad(tile, [(side_px,) * 2] * 2 + [(0, 0)], "symmetric"))
    low, high = (side_px * (1.5 + sign / (2 * factor)) for sign in (-1, 1))
    box = low, low, high, high
    return np.asarray(field.resize((side_px, side_px), Image.Resampling.BICUBIC, box))


def compress_jpeg(quality: int, tile: Pixels) -> Pixels:
    Image.fromarray(tile).save(file := io.BytesIO(), "JPEG", quality=quality)
    return np.asarray(Image.open(file))


def blur(sigma_px: float, tile: Pixels) -> Pixels:
    return np.asarray(Image.fromarray(tile).filter(ImageFilter.GaussianBlur(sigma_px)))


def change_scanner_colour(tile: Pixels) -> Pixels:
    """Apply crosstalk between the colour channels, and another gamma to each."""
    crosstalk = np.array([[0.9, 0.1, 0], [0.05, 0.9, 0.05], [0, 0.1, 0.9]])
    return to_pixels(255 * (tile / 255 @ crosstalk.T) ** [1.15, 0.95, 0.85])


SHIFTS: dict[str, Callable[[Pixels], Pixels]] = {
    "None": lambda tile: tile,
    "Faded stain (× 0.6)": partial(scale_stains, 0.6, 0.6, 0.6),
    "Haematoxylin × 0.7, eosin × 1.3": partial(scale_stains, 0.7, 1.3, 1),
    "Twice the magnification": partial(magnify, 2),
    "Half the magnification": partial(magnify, 0.5),
    "Darker (× 0.75)": lambda tile: to_pixels(0.75 * tile),
    "JPEG quality 30": partial(compress_jpeg, 30),
    "Another scanner's colour": change_scanner_colour,
    "Blur, σ = 1.2 px": partial(blur, 1.2),
    # These were not looked at while the check was designed.
    "Very faded stain (× 0.35)": partial(scale_stains, 0.35, 0.35, 0.35),
    "Haematoxylin × 0.4": partial(scale_stains, 0.4, 1, 1),
    "1.4 times the magnification": partial(magnify, 1.4),
    "Red and blue swapped": lambda tile: np.ascontiguousarray(tile[..., ::-1]),
    "Haematoxylin × 1.3, eosin × 0.7": partial(scale_stains, 1.3, 0.7, 1),
    "Strong stain (× 1.4)": partial(scale_stains, 1.4, 1.4, 1.4),
    "0.75 times the magnification": partial(magnify, 0.75),
    "Blur, σ = 0.7 px": partial(blur, 0.7),
}


def read_test_tiles(data_directory: Path, model: Model) -> tuple[list[Pixels], NDArray[np.int64]]:
    """Return the pixels and the classes of the tiles that `model` has not seen."""
    labelled = read_labelled_images(data_directory / "kather-2016/labelled.csv", model.labels)
    calibration_hashes = read_score_table(model.directory / "scores.csv").image_hashes
    assert calibration_hashes is not None
    assert model.training_hashes is not None
    used_hashes = model.training_hashes | set(calibration_hashes)
    images = [decode_image(path.read_bytes()) for path in labelled.paths]
    rows = [row for row, image in enumerate(images) if compute_image_hash(image) not in used_hashes]
    return [images[row].pixels for row in rows], labelled.y_true[rows]


def format_row(
    name: str, scores: Sequence[Score], y_true: NDArray[np.int64], certificate: Certificate
) -> str:
    """Return the outcomes of single images, and of streams that are resampled from them."""
    policy = certificate.policy()
    y_pred = np.array([score.y_pred for score in scores])
    is_answered = policy.accepts(y_pred, [score.confidence for score in scores])
    streams = np.random.default_rng(0).integers(len(scores), size=(STREAM_COUNT, STREAM_LENGTH))
    reference = certificate.data.drift_reference
    is_drifted = np.array(
        [list(iter_drift_statuses(reference, [scores[row] for row in rows])) for rows in streams]
    )
    stream_rows = streams[is_answered[streams] & ~is_drifted]
    delay = np.median(np.where(is_drifted.any(axis=1), is_drifted.argmax(axis=1) + 1, np.inf))

    image_cells, stream_cells, verdict = [], [], "Yes"
    for metric, true_class in CLASS_BY_METRIC.items():
        bound, is_class = policy.bounds[metric].at_most, y_true == true_class
        is_error = is_class & (y_pred != true_class)
        error_count, count = int(is_error[is_answered].sum()), int(is_class[is_answered].sum())
        image_cells.append(f"{error_count} of {count}")
        stream_count = is_class[stream_rows].sum()
        stream_rate = is_error[stream_rows].sum() / max(stream_count, 1)
        stream_cells.append(f"{stream_rate:.1%}" if stream_count else "–")
        if count and binomtest(error_count, count, bound, "greater").pvalue < 0.05:
            verdict = "**No**"
        elif count and error_count / count > bound and verdict == "Yes":
            verdict = "Unclear"
    cells = [
        *(name, f"{is_answered.mean():.1%}", *image_cells, verdict),
        f"{delay:.0f}" if np.isfinite(delay) else "never",
        *(f"{stream_rows.size / streams.size:.1%}", *stream_cells),
    ]
    return f"| {' | '.join(cells)} |"


def main(data_directory: Path, model_directory: Path = BUNDLED_MODEL_DIRECTORY) -> None:
    model = Model.load(model_directory)
    certificate = Certificate.load(model_directory / CERTIFICATE_FILE)
    scorer = Scorer(model, "cpu").with_ood_check(certificate.ood_check)
    tiles, y_true = read_test_tiles(data_directory, model)

    def score_tile(shift: Callable[[Pixels], Pixels], tile: Pixels) -> Score:
        return scorer.score_decoded_images([DecodedImage(shift(tile))])[0]

    bounds = certificate.policy().bounds
    print(f"{len(tiles)} tiles, {y_true.sum()} positive; bounds", end=" ")
    print(*(f"{metric}<={bounds[metric].at_most}" for metric in CLASS_BY_METRIC), end="\n\n")
    print(
        "| Shift | Answered | False negatives | False positives | Bounds hold | Alarm at image "
        f"| Answered in stream | FNR in stream | FPR in stream |\n{'| --- ' * 9}|"
    )
    with ThreadPoolExecutor(get_available_cpu_count()) as executor:
        for name, shift in SHIFTS.items():
            scores = list(executor.map(partial(score_tile, shift), tiles))
            print(format_row(name, scores, y_true, certificate), flush=True)
    paths = sorted((data_directory / "other-site").glob("*/*"))
    scores = scorer.score_decoded_images(decode_image(path.read_bytes()) for path in paths)
    is_tumor = np.array([path.parent.name == "tum" for path in paths], np.int64)
    print(format_row(f"Another laboratory ({len(paths)} tiles)", scores, is_tumor, certificate))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
