"""One pass over a data set's image files: their hashes, sizes and preprocessed pixels."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from tqdm import tqdm

from demur_core.errors import BadInput, ImageError
from demur_core.score import UNREADABLE
from demur_scoring.cpu_count import get_available_cpu_count
from demur_scoring.images.files import require_files, try_decode_file
from demur_scoring.images.image import compute_image_hash
from demur_scoring.images.input_format import InputPixels
from demur_scoring.images.preprocessing import Preprocessing, Rejection


@dataclass(frozen=True, slots=True)
class ImageFile:
    """The identity and geometry of an image file. `image_hash` is empty if it is unreadable."""

    path: Path
    image_hash: str = ""
    side_px: float = 0
    """The geometric mean of the width and height."""
    spacing_um_px: float | None = None
    deep_hash: str = ""
    """The `image_hash` under a model that keeps the depth, if that is another value."""

    @property
    def content_hash(self) -> str:
        """The hash of all that the file holds: equal only if no model can tell them apart."""
        return self.deep_hash or self.image_hash


def scan_image_files(paths: Sequence[Path]) -> list[ImageFile]:
    """Decode and hash `paths` in parallel. Raises BadInput if a file does not exist."""
    require_files(paths)
    with ThreadPoolExecutor(get_available_cpu_count()) as pool:
        return list(
            tqdm(
                pool.map(_read_image_info, paths), "Reading", len(paths), unit="image", disable=None
            )
        )


def collect_image_hashes(files: Iterable[ImageFile]) -> frozenset[str]:
    """Return the distinct hashes of the readable `files`, under any model."""
    hashes = (value for file in files for value in (file.image_hash, file.deep_hash))
    return frozenset(hashes) - {""}


def compute_median_side_px(files: Sequence[ImageFile]) -> int:
    """Return the median `side_px` of the readable `files`. Raises BadInput if there are none."""
    sides_px = [file.side_px for file in files if file.image_hash]
    if not sides_px:
        raise BadInput("none of the training images is readable")
    return round(median(sides_px))


def iter_preprocessed(
    files: Sequence[ImageFile], preprocessing: Preprocessing
) -> Iterator[InputPixels | Rejection]:
    """Yield each file's network input, or a Rejection if it is unreadable or of wrong geometry."""
    for file in tqdm(files, "Preparing", unit="image", disable=None):
        yield preprocess_file(file, preprocessing)


def preprocess_file(file: ImageFile, preprocessing: Preprocessing) -> InputPixels | Rejection:
    """Return one item of `iter_preprocessed`."""
    image = try_decode_file(file.path)
    if isinstance(image, ImageError):
        return Rejection(UNREADABLE)
    return preprocessing.preprocess(image)


def remove_cross_split_duplicates(
    splits: Iterable[Iterable[int]], files: Sequence[ImageFile]
) -> list[list[int]]:
    """Return each split's indices into `files`, without images that an earlier split contains."""
    seen_hashes: set[str] = set()
    deduplicated = []
    for indices in splits:
        deduplicated.append([i for i in indices if files[i].content_hash not in seen_hashes])
        seen_hashes |= collect_image_hashes(files[i] for i in deduplicated[-1])
    return deduplicated


def _read_image_info(path: Path) -> ImageFile:
    image = try_decode_file(path)
    if isinstance(image, ImageError):
        return ImageFile(path)
    height_px, width_px, _ = image.pixels.shape
    side_px = (height_px * width_px) ** 0.5
    image_hash = compute_image_hash(image)
    deep_hash = compute_image_hash(image, keeps_depth=True) if image.samples else image_hash
    deep_hash = "" if deep_hash == image_hash else deep_hash
    return ImageFile(path, image_hash, side_px, image.spacing_um_px, deep_hash)
