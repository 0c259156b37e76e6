"""The queue in front of a real scorer, which the tests block to observe the order of its work."""

import asyncio
import hashlib
import io
import threading

import pytest
from PIL import Image

from demur_core.errors import DemurError
from demur_scoring.images.image import DecodedImage
from demur_scoring.scorer import Scorer
from demur_service.fair_executor import Requester, current_requester
from demur_service.inference.batcher import ScoringQueue
from tests.support.models import make_model, make_tile_pixels

BREAKS_SCORER = b"patient"


class BlockingScorer(Scorer):
    """Blocks after it has decoded `blocking_image`, until `resume_event` is set."""

    def __init__(self, model, blocking_image):
        super().__init__(model, "cpu")
        self.blocking_image = blocking_image
        self.blocked_event, self.resume_event = threading.Event(), threading.Event()
        self.batch_lengths = []

    def score_decoded_images(self, images):
        images = list(images)
        self.batch_lengths.append(len(images))
        return super().score_decoded_images(images)

    def decode_image(self, image, *arguments):
        if image == BREAKS_SCORER:
            raise ValueError(image)
        result = super().decode_image(image, *arguments)
        if image == self.blocking_image and isinstance(result, DecodedImage):
            self.blocked_event.set()
            self.resume_event.wait()
        return result


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), native_px=512)


def start_scoring(queue, scorer, key_id, *images):
    current_requester.set(Requester(key_id, asyncio.get_running_loop().create_future()))
    return asyncio.create_task(queue.score_images(scorer, images))


def create_tile(blueness, size_px=256):
    file = io.BytesIO()
    image = Image.fromarray(make_tile_pixels(blueness))
    image.resize((size_px, size_px), Image.Resampling.NEAREST).save(file, "PNG")
    return file.getvalue()


def score_behind_blocked_image(model, images):
    scorer = BlockingScorer(model, create_tile(0))

    async def run():
        queue = ScoringQueue(size=100)
        first = start_scoring(queue, scorer, "a", scorer.blocking_image)
        await asyncio.to_thread(scorer.blocked_event.wait)
        others = [start_scoring(queue, scorer, "a", image) for image in images]
        await asyncio.sleep(0)
        scorer.resume_event.set()
        await first
        return [outcome for [outcome] in await asyncio.gather(*others)]

    return scorer, asyncio.run(run())


def test_single_image_starts_at_once_and_queued_images_are_batched(model):
    images = [create_tile(index / 10 + 0.05) for index in range(10)]
    scorer, outcomes = score_behind_blocked_image(model, images)
    assert scorer.batch_lengths == [1, 8, 2]
    assert [outcome.image_sha256 for outcome in outcomes] == [
        hashlib.sha256(image).hexdigest() for image in images
    ]


def test_image_that_breaks_the_scorer_fails_no_other(model):
    images = [create_tile(1), BREAKS_SCORER, create_tile(-1)]
    scorer, [before, broken, after] = score_behind_blocked_image(model, images)
    assert [before.score, after.score] == scorer.score_images(images[::2])
    assert isinstance(broken, RuntimeError)
    assert "patient" not in str(broken)


def test_large_image_scores_as_offline_and_delays_no_small_image_of_its_key(model):
    small, large = create_tile(1), create_tile(-1, size_px=1100)
    scorer = BlockingScorer(model, large)

    async def run():
        queue = ScoringQueue(size=100)
        single = start_scoring(queue, scorer, "a", large)
        await asyncio.to_thread(scorer.blocked_event.wait)
        small_outcomes = await start_scoring(queue, scorer, "a", small)
        scorer.resume_event.set()
        return small_outcomes + await single + await start_scoring(queue, scorer, "a", large, small)

    scores = [outcome.score for outcome in asyncio.run(run())]
    assert scores == scorer.score_images([small, large, large, small])


def test_full_queue_of_one_key_neither_rejects_nor_delays_another(model):
    scorer = BlockingScorer(model, create_tile(0))

    async def run():
        queue = ScoringQueue(size=2)
        flood = [start_scoring(queue, scorer, "a", scorer.blocking_image) for _ in range(2)]
        with pytest.raises(DemurError) as error:
            await start_scoring(queue, scorer, "a", create_tile(1))
        assert error.value.code == "queue_full"
        [outcome] = await start_scoring(queue, scorer, "b", create_tile(1))
        assert [outcome.score] == scorer.score_images([create_tile(1)])
        assert queue.in_flight_count == 2
        scorer.resume_event.set()
        await asyncio.gather(*flood)

    asyncio.run(run())
