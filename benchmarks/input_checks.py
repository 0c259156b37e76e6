"""The rejection rates and the latency of the input checks.

    python benchmarks/input_checks.py DATA

DATA contains `kather-2016/` (tiles.csv, labelled.csv) and `other-site/`. The checks are fitted on
the bundled model's training split and measured on the other tiles.
"""

import csv
import sys
import timeit
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from importlib.resources import files
from importlib.resources.abc import Traversable
from operator import methodcaller
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

from demur_scoring.images.decode import decode_image
from demur_scoring.images.image import DecodedImage, Pixels
from demur_scoring.images.preprocessing import Preprocessing, Rejection
from demur_scoring.input_checks.checks import InputChecks
from demur_scoring.training.dataset import SPLIT_FRACTIONS, split_rows

PREPROCESSING = Preprocessing(size_px=150, mean=(0, 0, 0), std=(1, 1, 1))
# None of these was used in the design of the checks.
PHOTOGRAPHS = [
    files("sklearn.datasets") / "images/china.jpg",
    files("sklearn.datasets") / "images/flower.jpg",
    files("skimage.data") / "motorcycle_left.png",
    files("skimage.data") / "hubble_deep_field.jpg",
    files("skimage.data") / "retina.jpg",
]
RADIOLOGY_IMAGES = [
    files("pydicom.data") / "test_files" / name
    for name in ("CT_small.dcm", "MR_small.dcm", "J2K_pixelrep_mismatch.dcm", "examples_jpeg2k.dcm")
]


def preprocess_tile(image: DecodedImage) -> Pixels:
    pixels = PREPROCESSING.preprocess(image)
    if isinstance(pixels, Rejection):
        raise ValueError(f"a tile of shape {image.pixels.shape} is rejected: {pixels.reason}")
    return pixels


def read_tile(path: Path) -> Pixels:
    return preprocess_tile(decode_image(path.read_bytes()))


def read_csv_rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines()))


def iter_random_crops(paths: Iterable[Traversable], crop_count: int = 20) -> Iterator[Pixels]:
    """Yield random squares at random scales, so that geometry cannot cause a rejection."""
    rng = np.random.default_rng(0)
    for path in paths:
        image = decode_image(path.read_bytes()).pil_image
        for side_px in rng.integers(min(image.size) // 3, min(image.size), crop_count):
            x, y = (rng.integers(length_px - side_px) for length_px in image.size)
            box = (x, y, x + side_px, y + side_px)
            yield np.asarray(image.resize((150, 150), Image.Resampling.BILINEAR, box))


def transform_tiles(
    tiles: Iterable[Pixels], transform: Callable[[Image.Image], Image.Image]
) -> list[Pixels]:
    images = (transform(Image.fromarray(tile)) for tile in tiles)
    return [preprocess_tile(DecodedImage(np.asarray(image))) for image in images]


def format_rejections(checks: InputChecks, images: list[Pixels]) -> str:
    reasons = Counter(filter(None, map(checks.get_rejection_reason, images)))
    counts = ", ".join(f"{count} {reason}" for reason, count in reasons.most_common())
    return f"{reasons.total() / len(images):.1%} ({counts})"


def main(data_directory: Path) -> None:
    dataset_directory = data_directory / "kather-2016"
    metadata = {row["path"]: row for row in read_csv_rows(dataset_directory / "tiles.csv")}
    labelled_paths = [row["path"] for row in read_csv_rows(dataset_directory / "labelled.csv")]
    training_rows = split_rows(np.arange(len(labelled_paths)), list(SPLIT_FRACTIONS.values()), 0)[0]
    training_paths = [labelled_paths[row] for row in training_rows]
    held_out_paths = sorted(set(labelled_paths) - set(training_paths))
    tiles = {path: read_tile(dataset_directory / path) for path in metadata}
    fitted_checks = InputChecks.fit(tiles[path] for path in training_paths)
    all_checks = fitted_checks, InputChecks.create_default()

    def select_tiles(paths: Iterable[str], column: str, value: str) -> list[Pixels]:
        return [tiles[path] for path in paths if metadata[path][column] == value]

    def print_row(name: str, images: Iterable[Pixels]) -> None:
        images = list(images)
        cells = " | ".join(format_rejections(checks, images) for checks in all_checks)
        print(f"| {name} | {len(images)} | {cells} |")

    held_out_tiles = [tiles[path] for path in held_out_paths]
    sample = held_out_tiles[::5]
    print("| Images | Count | Fitted | Default |\n| --- | --- | --- | --- |")
    print_row("Held-out tiles", held_out_tiles)
    for tissue in ("tumor", "adipose"):
        print_row(f"Of those, {tissue}", select_tiles(held_out_paths, "tissue", tissue))
    for tissue in ("complex", "empty"):
        print_row(f"Tissue {tissue}", select_tiles(metadata, "tissue", tissue))
    for sigma_px in (1, 2, 5, 10):
        blur = methodcaller("filter", ImageFilter.GaussianBlur(sigma_px))
        print_row(f"Blur, σ = {sigma_px} px", transform_tiles(sample, blur))
    print_row("Greyscale", transform_tiles(sample, lambda tile: tile.convert("L").convert("RGB")))
    crop = methodcaller("crop", (0, 0, 75, 75))
    print_row("Twice the magnification", transform_tiles(sample, crop))
    print_row("Noise", np.random.default_rng(0).integers(0, 256, (100, 150, 150, 3), np.uint8))
    print_row("Photographs", iter_random_crops(PHOTOGRAPHS))
    print_row("CT, MR, ultrasound", iter_random_crops(RADIOLOGY_IMAGES))
    print_row("Immunohistochemistry", iter_random_crops([files("skimage.data") / "ihc.png"]))
    for directory in sorted((data_directory / "other-site").iterdir()):
        print_row(f"Other site, {directory.name}", map(read_tile, sorted(directory.iterdir())))

    rejected_count = 0
    for slide in {row["slide"] for row in metadata.values()}:
        checks = InputChecks.fit(
            tiles[path] for path in training_paths if metadata[path]["slide"] != slide
        )
        slide_tiles = select_tiles(held_out_paths, "slide", slide)
        rejected_count += sum(checks.get_rejection_reason(tile) is not None for tile in slide_tiles)
    print(f"\nLeave-one-slide-out rejection rate: {rejected_count / len(held_out_tiles):.1%}")
    tile = select_tiles(held_out_paths, "tissue", "tumor")[0]
    totals_s = timeit.repeat(
        lambda: fitted_checks.get_rejection_reason(tile), number=100, repeat=20
    )
    print(f"One check at 150 px: {1000 * min(totals_s) / 100:.3f} ms")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
