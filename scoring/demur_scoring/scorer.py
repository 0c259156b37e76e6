"""The scoring pipeline of calibration and serving: preprocess, check, infer, postprocess."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import batched
from typing import Self

import numpy as np
from numpy.typing import NDArray

from demur_core.errors import ImageError
from demur_core.ood_check import OodCheck
from demur_core.score import UNFAMILIAR, Score
from demur_scoring.engines.base import GPU_CONCURRENCY, Engine, ImageBatch
from demur_scoring.engines.factory import create_verified_engine
from demur_scoring.images.decode import decode_image
from demur_scoring.images.header import (
    MAX_SMALL_IMAGE_PIXELS,
    DecodingStoppedError,
    HeaderCallback,
    ImageHeader,
    ignore_header,
)
from demur_scoring.images.image import DecodedImage
from demur_scoring.images.input_format import InputPixels
from demur_scoring.images.preprocessing import Rejection
from demur_scoring.input_checks.ood_detector import OodDetector
from demur_scoring.model.artifact import Model
from demur_scoring.model.config import ModelConfig
from demur_scoring.model.reference_check import compute_reference_embedding, verify_embedding
from demur_scoring.postprocessing import score_outputs

# Each stage runs on a chunk of images, since inference evicts the code of the other stages from the
# CPU caches.
_CHUNK_IMAGE_COUNT = 8
_CHUNK_BYTES = 2**20


class _GeometryRejectedError(DecodingStoppedError):
    """Stops the decoding of an image that preprocessing would reject for `reason`."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class Scorer:
    """Scores images with one model. Blocking and thread-safe; on a CPU each caller uses one core.

    Args:
        model: The model to run.
        device: `auto`, `cpu` or `cuda`.
        thread_count: The number of concurrent callers for which the engine is compiled in advance.
        engine: An engine of `model` to use instead of creating one on `device`.

    Attributes:
        ood_check: The out-of-distribution check that it applies; at first, that of the model.
        config: The model's configuration for `preprocess_image`, with the pixel checks in force.
        embedding_width: The number of early features; 0 if the engine has none.
        batch_size: The maximum batch size of the engine.
        chunk_size: The number of images that one call should pass for full throughput.
        concurrency: The number of concurrent calls that saturate one core: while one waits for a
            GPU, another decodes.

    Raises:
        ModelError: `device` is unusable, or the engine does not reproduce the reference logits.
        MissingExtraError: `device` or the model's precision needs torch, which is not installed.
    """

    def __init__(
        self,
        model: Model,
        device: str = "auto",
        thread_count: int = 1,
        engine: Engine | None = None,
    ) -> None:
        self.model = model
        self._engine = engine or create_verified_engine(model, device, thread_count)
        self.device = self._engine.device
        self.batch_size = self._engine.batch_sizes[-1]
        self.chunk_size = max(self.batch_size, _CHUNK_IMAGE_COUNT)
        self.concurrency = GPU_CONCURRENCY if self.device == "cuda" else 1
        self.embedding_width = self._engine.embedding_width
        self._set_ood_check(model.config.ood_check)

    def with_ood_check(self, check: OodCheck | None) -> Self:
        """Return a scorer on the same engine that applies a certificate's `ood_check`.

        It replaces the checks that the model learned from its training images; None restores them.

        Raises:
            ModelError: The engine does not reproduce the features that `check` was fitted on.
        """
        scorer = copy.copy(self)
        scorer._set_ood_check(check or self.model.config.ood_check)
        return scorer

    def with_embeddings(self) -> Self:
        """Return a scorer on the same engine that sets `Score.embedding`, for fitting a check.

        It rejects no image as `unfamiliar`.
        """
        scorer = copy.copy(self)
        scorer._set_ood_check(None, keeps_embeddings=True)
        return scorer

    def compute_reference_embedding(self) -> NDArray[np.float32]:
        """Return the value for `OodCheck.reference`."""
        return compute_reference_embedding(
            self._engine.infer, self.model.preprocessing.input_format
        )

    def _set_ood_check(self, check: OodCheck | None, keeps_embeddings: bool = False) -> None:
        if check:
            verify_embedding(self._engine.infer, self.model.preprocessing.input_format, check)
        self.ood_check, self._keeps_embeddings = check, keeps_embeddings
        self._ood_detector = OodDetector.from_check(check) if check else None
        input_checks = self.model.config.input_checks
        # The colour range of the training images would reject a new site.
        if keeps_embeddings or (check and check.source == "calibration"):
            input_checks = input_checks.model_copy(update={"colour_range": None})
        update = {"input_checks": input_checks, "ood_check": None}
        self.config = self.model.config.model_copy(update=update)

    def score_images(self, images: Sequence[bytes]) -> list[Score | ImageError]:
        """Return the score or the error of each encoded image, in order."""
        return self.score_decoded_images(map(self.decode_image, images))

    def decode_image(
        self, image: bytes, on_header: HeaderCallback = ignore_header
    ) -> DecodedImage | Score | ImageError:
        """Decode an image file for `score_decoded_images`, or return its error.

        A large image whose geometry preprocessing would reject is not decoded: its score is
        returned. `on_header` is called for every other image, and may raise DecodingStoppedError.
        """

        def check_header(header: ImageHeader) -> None:
            if header.stored_pixel_count > MAX_SMALL_IMAGE_PIXELS:
                geometry = header.width_px, header.height_px, header.spacing_um_px
                if reason := self.model.preprocessing.get_geometry_rejection(*geometry):
                    raise _GeometryRejectedError(reason)
            on_header(header)

        try:
            return decode_image(image, check_header)
        except _GeometryRejectedError as rejection:
            return Score.from_rejection(rejection.reason)
        except ImageError as error:
            return type(error)(str(error))  # The original's traceback references the file's bytes.

    def score_decoded_images[Other](
        self, images: Iterable[DecodedImage | Other]
    ) -> list[Score | Other]:
        """Return the score of each DecodedImage, in order. Other items are passed through."""
        results: list[Score | Other] = []
        config = self.config
        preprocessed = (
            item
            for chunk in _iter_chunks(images)
            for item in [preprocess_image(config, image) for image in chunk]
        )
        for items in batched(preprocessed, self.chunk_size, strict=False):
            batch = [item for item in items if isinstance(item, np.ndarray)]
            scores = iter(self.score_pixels(batch))
            results += [next(scores) if isinstance(item, np.ndarray) else item for item in items]
        return results

    def score_pixels(self, images: ImageBatch) -> list[Score]:
        """Return the score of each array that `preprocess_image` has returned."""
        scores: list[Score] = []
        embeddings: list[NDArray[np.float32]] = []
        for start in range(0, len(images), self.batch_size):
            outputs = self._engine.infer(images[start : start + self.batch_size])
            scores += score_outputs(self.model.kind, outputs)
            if outputs.embedding is not None:
                embeddings.append(outputs.embedding)
        if embeddings and self._ood_detector:
            distances = self._ood_detector.compute_distances(np.concatenate(embeddings))
            return list(map(_apply_distance, scores, distances.tolist(), strict=True))
        if embeddings and self._keeps_embeddings:
            return [
                score if score.reason else replace(score, embedding=embedding)
                for score, embedding in zip(scores, np.concatenate(embeddings), strict=True)
            ]
        return scores


def apply_ood_detector[S: Score](detector: OodDetector, scores: Sequence[S]) -> list[S]:
    """Turn the `scores` of `Scorer.with_embeddings` into those under the check of `detector`."""
    embeddings = [score.embedding for score in scores if score.embedding is not None]
    rows = np.reshape(embeddings, (-1, detector.centres.shape[1]))
    distances = iter(detector.compute_distances(rows).tolist())
    return [s if s.embedding is None else _apply_distance(s, next(distances)) for s in scores]


def _apply_distance[S: Score](score: S, distance: float) -> S:
    if score.reason:
        return score
    if distance <= 1:
        return replace(score, ood_distance=distance)
    finite_distance = distance if math.isfinite(distance) else None
    return replace(
        score, y_pred=0, confidence=math.nan, reason=UNFAMILIAR, ood_distance=finite_distance
    )


def preprocess_image[Other](
    config: ModelConfig, image: DecodedImage | Other
) -> InputPixels | Score | Other:
    """Return the network's input, or the score of an image that an input check rejects.

    An `image` that is not a DecodedImage is passed through.
    """
    if not isinstance(image, DecodedImage):
        return image
    pixels = config.preprocessing.preprocess(image)
    if isinstance(pixels, Rejection):
        return Score.from_rejection(pixels.reason)
    reason = config.input_checks.get_rejection_reason(pixels)
    return Score.from_rejection(reason) if reason else pixels


def _iter_chunks[Other](
    items: Iterable[DecodedImage | Other],
) -> Iterator[list[DecodedImage | Other]]:
    """Yield lists of `_CHUNK_IMAGE_COUNT` items, or fewer once they exceed `_CHUNK_BYTES`."""
    chunk, size_bytes = [], 0
    for item in items:
        chunk.append(item)
        size_bytes += item.pixels.nbytes if isinstance(item, DecodedImage) else 0
        if len(chunk) == _CHUNK_IMAGE_COUNT or size_bytes > _CHUNK_BYTES:
            yield chunk
            chunk, size_bytes = [], 0
    yield chunk
