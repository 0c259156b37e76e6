import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from demur_core.errors import BadInput, ImageError
from demur_scoring.file_scorer import FileScorer
from demur_scoring.images.decode import decode_image
from demur_scoring.images.image import DecodedImage, compute_image_hash
from demur_scoring.scorer import Scorer
from tests.support.models import make_model, make_tile_pixels, make_tile_png


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), confidence="mc-dropout")


def test_invalid_image_does_not_fail_its_batch(model):
    red, empty, truncated, blue = Scorer(model).score_images(
        [make_tile_png(-1), b"", make_tile_png(1)[:99], make_tile_png(1)]
    )
    assert (red.y_pred, blue.y_pred) == (0, 1)
    assert isinstance(empty, ImageError)
    assert isinstance(truncated, ImageError)


def test_rejected_image_has_nan_confidence(model):
    white, oversized = np.full((32, 32, 3), 255, np.uint8), make_tile_pixels(1, size_px=400)
    scores = Scorer(model).score_decoded_images([DecodedImage(white), DecodedImage(oversized)])
    assert [score.reason for score in scores] == ["blank", "wrong_size"]
    assert all(math.isnan(score.confidence) and score.y_pred == 0 for score in scores)


@pytest.mark.parametrize("thread_count", [1, 3])
def test_scores_are_independent_of_batch_and_concurrency(model, thread_count):
    images = [
        make_tile_png(blueness, seed) for seed, blueness in enumerate(np.linspace(-1, 1, 200))
    ]
    expected = Scorer(model, "cpu").score_images(images)
    scorer = Scorer(model, "cpu", thread_count)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda image: scorer.score_images([image])[0], images)) == expected
    assert len({score.confidence for score in expected}) == len(images)


def test_file_scorer_matches_scorer_in_order(model, tmp_path):
    images = [
        make_tile_png(index / 10 - 1, index) if index % 7 else b"corrupt" for index in range(20)
    ]
    paths = [tmp_path / f"{index}.png" for index in range(20)]
    for path, image in zip(paths, images, strict=True):
        path.write_bytes(image)
    progress = []
    scores = FileScorer(model, "cpu").score_files(paths, lambda *counts: progress.append(counts))
    expected_scores = Scorer(model, "cpu").score_images(images)
    for score, expected, image in zip(scores, expected_scores, images, strict=True):
        if isinstance(expected, ImageError):
            assert (score.reason, score.image_hash) == ("unreadable", "")
        else:
            assert (score.y_pred, score.confidence) == (expected.y_pred, expected.confidence)
            assert score.image_hash == compute_image_hash(decode_image(image))
    assert progress[-1] == (20, 20)


def test_missing_file_error_omits_file_name(model, tmp_path):
    with pytest.raises(BadInput, match="do not exist") as error_info:
        FileScorer(model).score_files([tmp_path / "jane-doe.png"])
    assert "jane" not in str(error_info.value)
