"""An image's network input as a PNG, which scores exactly as the image does.

It has none of the file's metadata, and its size does not depend on the image's.
"""

import io
from collections.abc import Callable, Sequence
from itertools import batched
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from demur_core.errors import ImageError
from demur_core.score import Score
from demur_scoring.file_scorer import FileScore, FileScorer, ProgressCallback
from demur_scoring.images.image import compute_image_hash
from demur_scoring.images.input_format import InputPixels
from demur_scoring.images.preprocessing import Rejection
from demur_scoring.model.artifact import Model
from demur_scoring.scorer import Scorer


def encode_network_input(scorer: Scorer, image: bytes) -> bytes:
    """Return the preprocessed pixels of the file `image`, or the reason why there are none.

    No input check is applied, because a new certificate may replace those of `scorer`.

    Raises:
        ImageError: `image` cannot be decoded.
    """
    decoded, text, file = scorer.decode_image(image), PngInfo(), io.BytesIO()
    if isinstance(decoded, ImageError):
        raise decoded
    if isinstance(decoded, Score):
        assert decoded.reason
        pixels: InputPixels | Rejection = Rejection(decoded.reason)
    else:
        preprocessing = scorer.model.preprocessing
        pixels = preprocessing.preprocess(decoded)
        text.add_text("image_hash", compute_image_hash(decoded, preprocessing.keeps_depth))
    if isinstance(pixels, Rejection):
        text.add_text("reason", pixels.reason)
        pixels = np.zeros((1, 1, 3), np.uint8)
    if pixels.dtype == np.float32:  # The four bytes of each value are stored as one RGBA pixel.
        pixels = pixels.view(np.uint8).reshape(len(pixels), -1, 4)
    Image.fromarray(pixels).save(file, "PNG", compress_level=1, pnginfo=text)
    return file.getvalue()


class NetworkInputScorer(FileScorer):
    """Scores the results of `encode_network_input`, which `read_input` returns by name."""

    def __init__(self, model: Model, device: str, read_input: Callable[[str], bytes]) -> None:
        super().__init__(model, device)
        self._read_input = read_input

    def score_files(
        self, paths: Sequence[Path], on_progress: ProgressCallback | None = None
    ) -> list[FileScore]:
        """Return the score of the input that each of `paths` names, in order."""
        scores: list[FileScore] = []
        for chunk in batched(paths, self.scorer.chunk_size, strict=False):
            items = [self._load_input(path.name) for path in chunk]
            batch = [item for _, item in items if isinstance(item, np.ndarray)]
            inferred = iter(self.scorer.score_pixels(batch))
            scores += [
                FileScore.from_score(
                    item if isinstance(item, Score) else next(inferred), image_hash
                )
                for image_hash, item in items
            ]
            if on_progress:
                on_progress(len(scores), len(paths))
        return scores

    def _load_input(self, name: str) -> tuple[str, InputPixels | Score]:
        """Return the image's hash, and its pixels or the score of its rejection."""
        with Image.open(io.BytesIO(self._read_input(name)), formats=["PNG"]) as png:
            pixels, text = np.array(png), png.info
        if png.mode == "RGBA":
            pixels = pixels.view(np.float32).reshape(self.model.preprocessing.input_format.shape)
        reason = text.get("reason") or self.scorer.config.input_checks.get_rejection_reason(pixels)
        return text.get("image_hash", ""), Score.from_rejection(reason) if reason else pixels
