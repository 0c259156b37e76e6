"""Parallel scoring of image files."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Self

from demur_core.errors import ImageError
from demur_core.ood_check import OodCheck
from demur_core.score import UNREADABLE, Score
from demur_scoring.cpu_count import get_available_cpu_count
from demur_scoring.images.files import require_files, try_decode_file
from demur_scoring.images.image import compute_image_hash
from demur_scoring.images.input_format import InputPixels
from demur_scoring.model.artifact import Model
from demur_scoring.model.config import ModelConfig
from demur_scoring.preprocessing_pool import PreprocessFunction, PreprocessingPool
from demur_scoring.scorer import Scorer, preprocess_image

ProgressCallback = Callable[[int, int], object]
"""Called with the number of files scored so far and the total number."""

_MAX_CHUNK_SIZE = 128
_MAX_PROCESS_COUNT = 32
_MIN_FILES_FOR_PROCESSES = 2000  # Fewer files are scored before the processes have started.


@dataclass(frozen=True, slots=True)
class FileScore(Score):
    """The score of a file. An unreadable file has an `error` and an empty `image_hash`."""

    image_hash: str = ""
    error: ImageError | None = None

    @staticmethod
    def from_score(
        score: Score, image_hash: str = "", error: ImageError | None = None
    ) -> FileScore:
        return FileScore(
            score.y_pred,
            score.confidence,
            score.reason,
            image_hash,
            error,
            ood_distance=score.ood_distance,
            embedding=score.embedding,
        )


class FileScorer:
    """Scores files on all CPUs. Decoding uses threads, or processes for many files on a GPU.

    The constructor takes the `model` and `device` of `Scorer`, and the `ood_check` of a
    certificate. It raises the errors of `Scorer`.
    """

    def __init__(
        self, model: Model, device: str = "auto", ood_check: OodCheck | None = None
    ) -> None:
        self.model = model
        self.scorer = Scorer(model, device).with_ood_check(ood_check)

    @property
    def ood_check(self) -> OodCheck | None:
        """The out-of-distribution check that it applies."""
        return self.scorer.ood_check

    def with_embeddings(self) -> Self:
        """Return a file scorer that uses `Scorer.with_embeddings`."""
        file_scorer = copy.copy(self)
        file_scorer.scorer = self.scorer.with_embeddings()
        return file_scorer

    def score_files(
        self, paths: Sequence[Path], on_progress: ProgressCallback | None = None
    ) -> list[FileScore]:
        """Return the score of each file in `paths`, in order.

        Raises:
            BadInput: A file does not exist.
        """
        require_files(paths)
        scores: list[FileScore] = []
        for chunk_scores in self._iter_chunk_scores(paths, len(paths)):
            scores += chunk_scores
            if on_progress:
                on_progress(len(scores), len(paths))
        return scores

    def iter_scores(self, files: Iterable[Path | bytes], file_count: int) -> Iterator[FileScore]:
        """Yield the score of each path or file content, in order, and read only a few ahead.

        `file_count` selects how files are decoded, and may be an estimate.
        """
        for chunk_scores in self._iter_chunk_scores(files, file_count):
            yield from chunk_scores

    def _iter_chunk_scores(
        self, files: Iterable[Path | bytes], file_count: int
    ) -> Iterator[list[FileScore]]:
        chunk_size = min(self.scorer.chunk_size, _MAX_CHUNK_SIZE)
        thread_count = get_available_cpu_count()
        preprocess: PreprocessFunction[FileScore] = partial(_preprocess_files, self.scorer.config)
        with ExitStack() as stack:
            if self.scorer.device == "cuda" and file_count >= _MIN_FILES_FOR_PROCESSES:
                process_count = min(thread_count, _MAX_PROCESS_COUNT)
                pool = PreprocessingPool(
                    process_count, chunk_size, self.model.preprocessing.input_format
                )
                preprocess = partial(stack.enter_context(pool).preprocess, preprocess)
                # The extra threads wait for the GPU while every process decodes.
                thread_count = process_count + 2 * self.scorer.concurrency
            executor = stack.enter_context(ThreadPoolExecutor(thread_count))
            chunks = batched(files, chunk_size, strict=False)
            score_chunk = partial(self._score_chunk, preprocess)
            yield from executor.map(score_chunk, chunks, buffersize=2 * thread_count)

    def _score_chunk(
        self, preprocess: PreprocessFunction[FileScore], paths: Sequence[Path | bytes]
    ) -> list[FileScore]:
        items = list(preprocess(paths))
        images = [pixels for _, pixels in items if pixels is not None]
        scores = iter(self.scorer.score_pixels(images))
        return [
            result if pixels is None else FileScore.from_score(next(scores), result.image_hash)
            for result, pixels in items
        ]


def _preprocess_files(
    config: ModelConfig, paths: Sequence[Path | bytes]
) -> Iterator[tuple[FileScore, InputPixels | None]]:
    """Yield each file's final score and None, or its hash in a placeholder score and its pixels."""
    for image in map(try_decode_file, paths):  # One at a time: decoded images may be large.
        if isinstance(image, ImageError):
            yield FileScore.from_score(Score.from_rejection(UNREADABLE), error=image), None
            continue
        preprocessed = preprocess_image(config, image)
        image_hash = compute_image_hash(image, config.preprocessing.keeps_depth)
        if isinstance(preprocessed, Score):
            yield FileScore.from_score(preprocessed, image_hash), None
        else:
            yield FileScore(0, math.nan, image_hash=image_hash), preprocessed
