"""The bounded queues between the event loop and the threads that decode and score images."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from weakref import WeakValueDictionary

from demur_core.errors import ImageError, QueueFullError
from demur_core.score import Score
from demur_scoring.cpu_count import get_available_cpu_count
from demur_scoring.images.decode import read_header
from demur_scoring.images.header import MAX_SMALL_IMAGE_PIXELS, DecodingStoppedError, ImageHeader
from demur_scoring.images.image import DecodedImage
from demur_scoring.scorer import Scorer
from demur_service.fair_executor import FairScheduler, KeyActivity, Workload, current_requester
from demur_service.limits import MAX_WAITING_BATCH_IMAGES
from demur_service.logging_config import log
from demur_service.shared_state import SharedWorkerState

_SINGLE_IMAGE_THREADS = 4
_MAX_BULK_THREADS_PER_KEY = 16


@dataclass(frozen=True, slots=True)
class ScoredImage:
    """A score, with the hash of the image file for the audit log."""

    score: Score
    image_sha256: str


@dataclass(frozen=True, slots=True)
class _SizedImage:
    image: bytes
    pixel_count: int


class _LargeImageError(DecodingStoppedError):
    def __init__(self, pixel_count: int) -> None:
        self.pixel_count = pixel_count


class ScoringQueue:
    """Scores images in threads. Small single images have a pool that bulk work cannot delay.

    Args:
        size: The number of single images that each key may have in flight.
        shared_state: See KeyActivity.
    """

    def __init__(self, size: int, shared_state: SharedWorkerState | None = None) -> None:
        self.activity = KeyActivity(shared_state)
        self._size = size
        self._single_counts: Counter[str] = Counter()
        self._batch_image_counts: Counter[str] = Counter()
        self._bulk_threads_per_key = min(get_available_cpu_count(), _MAX_BULK_THREADS_PER_KEY)
        self._single_scheduler = FairScheduler("single", _SINGLE_IMAGE_THREADS, self.activity)
        self._bulk_scheduler = FairScheduler("bulk", self._bulk_threads_per_key + 1, self.activity)
        # Weak, so that it keeps no engine in memory after the last request that uses it.
        self._single_workloads = WeakValueDictionary[Scorer, Workload[bytes, _ImageOutcome]]()

    @property
    def in_flight_count(self) -> int:
        """The number of images in flight, over all keys."""
        return self._single_counts.total() + self._batch_image_counts.total()

    def check_capacity(self, key_id: str, is_batch: bool) -> None:
        """Raise QueueFullError if the key has its limit of such images in flight."""
        if is_batch:
            is_full = self._batch_image_counts[key_id] >= MAX_WAITING_BATCH_IMAGES
        else:
            is_full = self._single_counts[key_id] >= self._size
        if is_full:
            raise QueueFullError("images")

    async def score_images(
        self, scorer: Scorer, images: Sequence[bytes]
    ) -> list[ScoredImage | Exception]:
        """Return each image's score or its own error, in order, for `current_requester`.

        Raises:
            QueueFullError: See `check_capacity`.
            ClientDisconnect: The connection closed before the last image was scored.
        """
        key_id, is_batch = current_requester.get().key_id, len(images) > 1
        self.check_capacity(key_id, is_batch)
        counts = self._batch_image_counts if is_batch else self._single_counts
        counts[key_id] += len(images)
        try:
            if is_batch:
                workload = self._build_batch_workload(scorer, len(images))
                outcomes = await self._bulk_scheduler.map_items(workload, images)
            else:
                workload = self._get_single_workload(scorer)
                outcomes = await self._single_scheduler.map_items(workload, images)
            deferred = [outcome for outcome in outcomes if isinstance(outcome, _SizedImage)]
            score_large = partial(_score_large_image, scorer)
            scored = iter(await self._map_sized_images(score_large, deferred) if deferred else ())
            return [
                next(scored) if isinstance(outcome, _SizedImage) else outcome
                for outcome in outcomes
            ]
        finally:
            counts[key_id] -= len(images)

    async def process_image[Result](
        self, function: Callable[[bytes], Result], image: bytes
    ) -> Result:
        """Return `function(image)`, where `function` decodes it, under the limits of scoring.

        Raises:
            ImageError: The image's header cannot be read.
            QueueFullError, ClientDisconnect: See `score_images`.
        """
        key_id = current_requester.get().key_id
        self.check_capacity(key_id, is_batch=False)
        self._single_counts[key_id] += 1
        try:
            [header] = await self._single_scheduler.map_items(_READ_HEADERS, [image])
            sized_image = _SizedImage(image, header.stored_pixel_count)
            [result] = await self._map_sized_images(function, [sized_image])
            return result
        finally:
            self._single_counts[key_id] -= 1

    def _get_single_workload(self, scorer: Scorer) -> Workload[bytes, _ImageOutcome]:
        """Return the same object to concurrent requests, so that their images are batched."""
        if (workload := self._single_workloads.get(scorer)) is None:
            process = partial(_score_small_images, scorer)
            workload = Workload(process, scorer.chunk_size, scorer.concurrency)
            self._single_workloads[scorer] = workload
        return workload

    def _build_batch_workload(
        self, scorer: Scorer, image_count: int
    ) -> Workload[bytes, _ImageOutcome]:
        thread_count = self._bulk_threads_per_key
        batch_size = max(scorer.batch_size, min(scorer.chunk_size, image_count // thread_count))
        return Workload(partial(_score_small_images, scorer), batch_size, thread_count)

    async def _map_sized_images[Result](
        self, function: Callable[[bytes], Result], images: Sequence[_SizedImage]
    ) -> list[Result]:
        workload: Workload[_SizedImage, Result] = Workload(
            lambda batch: [function(item.image) for item in batch],
            max_threads_per_key=self._bulk_threads_per_key,
            get_pixel_count=lambda item: item.pixel_count,
        )
        return await self._bulk_scheduler.map_items(workload, images)


type _ImageOutcome = ScoredImage | Exception | _SizedImage

_READ_HEADERS: Workload[bytes, ImageHeader] = Workload(lambda batch: list(map(read_header, batch)))


def _stop_if_large(header: ImageHeader) -> None:
    if header.stored_pixel_count > MAX_SMALL_IMAGE_PIXELS:
        raise _LargeImageError(header.stored_pixel_count)


def _decode_if_small(
    scorer: Scorer, image: bytes
) -> DecodedImage | Score | ImageError | _SizedImage:
    try:
        return scorer.decode_image(image, _stop_if_large)
    except _LargeImageError as error:
        return _SizedImage(image, error.pixel_count)


def _score_small_images(scorer: Scorer, images: Sequence[bytes]) -> list[_ImageOutcome]:
    """Return each image's outcome. A large image is returned undecoded, with its pixel count."""
    try:
        scores = scorer.score_decoded_images(_decode_if_small(scorer, image) for image in images)
    except Exception as error:
        if len(images) > 1:  # An unexpected error from one image must not fail the others.
            return [outcome for image in images for outcome in _score_small_images(scorer, [image])]
        return [_log_and_redact(error)]
    return [
        _attach_hash(score, image) if isinstance(score, Score) else score
        for score, image in zip(scores, images, strict=True)
    ]


def _score_large_image(scorer: Scorer, image: bytes) -> ScoredImage | Exception:
    try:
        [score] = scorer.score_images([image])
    except Exception as error:
        return _log_and_redact(error)
    return _attach_hash(score, image) if isinstance(score, Score) else score


def _attach_hash(score: Score, image: bytes) -> ScoredImage:
    return ScoredImage(score, hashlib.sha256(image).hexdigest())


def _log_and_redact(error: Exception) -> Exception:
    log.error("scoring failed", exc_info=error)
    return RuntimeError(type(error).__name__)
