"""Comparing a model's probabilities with those of the user's own pipeline, and explaining a gap."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from demur_core.errors import BadInput, CheckFailed, ImageError
from demur_scoring.cpu_count import get_available_cpu_count
from demur_scoring.engines.base import Engine
from demur_scoring.engines.factory import create_engine
from demur_scoring.images.files import require_files, try_decode_file
from demur_scoring.images.image import DecodedImage
from demur_scoring.images.input_format import InputPixels, get_width_and_height
from demur_scoring.images.preprocessing import Preprocessing, Rejection
from demur_scoring.model.artifact import Model

PROBABILITY_TOLERANCE = 0.001

type _Probabilities = NDArray[np.float64]
type _Channels = tuple[float, ...]

_DIAGNOSIS_IMAGE_COUNT = 12
_MAX_CHANGE_COUNT = 2
_NORMALISATIONS: dict[str, tuple[_Channels, _Channels]] = {
    "--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225": (
        (0.485, 0.456, 0.406),
        (0.229, 0.224, 0.225),
    ),
    "--mean 0,0,0 --std 1,1,1": ((0,) * 3, (1,) * 3),
    "--mean 0 --std 1": ((0,), (1,)),
    "--mean 0.5 --std 0.5": ((0.5,), (0.5,)),
    "--mean 0.5,0.5,0.5 --std 0.5,0.5,0.5": ((0.5,) * 3, (0.5,) * 3),
    "--pixel-range 255 --mean 0,0,0 --std 1,1,1": ((0,) * 3, (1 / 255,) * 3),
    "--pixel-range 255 --mean 123.68,116.779,103.939 --std 1,1,1": (
        (123.68 / 255, 116.779 / 255, 103.939 / 255),
        (1 / 255,) * 3,
    ),
    "--mean 0.48145,0.45783,0.40821 --std 0.26863,0.2613,0.27578": (
        (0.48145, 0.45783, 0.40821),
        (0.26863, 0.2613, 0.27578),
    ),
}
_OPTIONS_BY_REASON = {
    "wrong_depth": "--bit-depth",
    "wrong_scale": "--spacing",
    "wrong_shape": "--size and --resize",
    "wrong_size": "--native-size",
}
_INTERPOLATIONS = ("bilinear", "bicubic", "nearest", "lanczos")
_BIT_DEPTHS = (10, 12, 14, 16)
_CROP_FRACTIONS = (0.875, 0.9, 0.95, 224 / 232, 1)


def _compute_sigmoid(logits: _Probabilities) -> _Probabilities:
    with np.errstate(invalid="ignore"):
        return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def _compute_logit(probabilities: _Probabilities) -> _Probabilities:
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(probabilities) - np.log1p(-probabilities))


# What the user's table would hold, given demur's probability.
_OUTPUT_CAUSES: dict[str, Callable[[_Probabilities], _Probabilities]] = {
    "": lambda p: p,
    "the label order (the table has the probability of the other label: reverse --labels and "
    "name the positive one by --positive, or correct the table)": lambda p: 1 - p,
    "softmax applied twice (your pipeline applies it to probabilities: correct the table)": (
        lambda p: _compute_sigmoid(2 * p - 1)
    ),
    "the sigmoid applied twice (your pipeline applies it to probabilities: correct the table)": (
        _compute_sigmoid
    ),
    "the output type (the output is a probability: give --output-type probabilities)": (
        _compute_logit
    ),
    "rounding (the table has two decimals: write at least four)": lambda p: p.round(2),
}


@dataclass(frozen=True)
class ScoreComparison:
    """A comparison that passed, of `image_count` images. The rejected ones were left out."""

    image_count: int
    rejected_count: int
    max_difference: float


@dataclass(frozen=True)
class _Geometry:
    """A way to resize an image. `causes` names its differences from the model's own."""

    causes: tuple[str, ...]
    preprocess: Callable[[DecodedImage], InputPixels | Rejection]


class _Match(NamedTuple):
    max_difference: float
    causes: list[str]


def verify_expected_scores(
    model: Model, paths: Sequence[Path], expected: _Probabilities
) -> ScoreComparison:
    """Compare the probability of the positive label for each of `paths` with `expected`.

    The input checks on pixels are not applied, since the user's pipeline has none. An image that
    preprocessing rejects has no probability: it is left out, with a warning.

    Raises:
        BadInput: An image is missing or unreadable, or preprocessing rejects every image.
        CheckFailed: A difference exceeds PROBABILITY_TOLERANCE. The message has the likely cause.
    """
    require_files(paths)
    results = _compute_file_probabilities(model, paths)
    rejections = [result for result in results if isinstance(result, Rejection)]
    if len(rejections) == len(paths):
        raise BadInput(_describe_rejections(rejections, len(paths)))
    if rejections:
        logging.getLogger(__name__).warning("%s.", _describe_rejections(rejections, len(paths)))
    rows = [row for row, result in enumerate(results) if not isinstance(result, Rejection)]
    actual, expected = np.array([results[row] for row in rows]), expected[rows]
    paths = [paths[row] for row in rows]
    differences = np.nan_to_num(np.abs(actual - expected), nan=1)
    if differences.max() <= PROBABILITY_TOLERANCE:
        return ScoreComparison(len(paths), len(rejections), float(differences.max()))
    worst_rows = np.argsort(-differences, kind="stable")[:_DIAGNOSIS_IMAGE_COUNT]
    images = [_decode_file(paths[row]) for row in worst_rows]
    causes = _find_causes(model, images, expected[worst_rows])
    diagnosis = (
        f"Likely cause: {' and '.join(causes)}. With that, the {len(images)} worst images match"
        if causes
        else "None of the usual alternatives for preprocessing or outputs explains it. Check that "
        "the table is from these weights, in evaluation mode and fp32, without augmentation, and "
        "that its images were resized with antialiasing, as Pillow does and OpenCV does not. "
        "If each output has its own sigmoid, give --output-type multi-label-logits and --positive"
    )
    row = worst_rows[0]
    raise CheckFailed(
        f"{(differences > PROBABILITY_TOLERANCE).sum():,} of {len(paths):,} probabilities of "
        f"{model.labels[1]!r} differ from the expected scores by more than {PROBABILITY_TOLERANCE}"
        f", and {((actual > 0.5) != (expected > 0.5)).sum():,} predictions change. The worst is "
        f"{paths[row].name!r}: {actual[row]:.4f}, expected {expected[row]:.4f}. {diagnosis}. "
        "No model was written"
    )


def _decode_file(path: Path) -> DecodedImage:
    image = try_decode_file(path)
    if isinstance(image, ImageError):
        raise BadInput(f"{path.name!r} of the expected scores is unreadable: {image}")
    return image


def _describe_rejections(rejections: Sequence[Rejection], total_count: int) -> str:
    reasons = ", ".join(
        f"{count:,} {reason} (see {_OPTIONS_BY_REASON.get(reason, 'docs/images.md')})"
        for reason, count in Counter(rejection.reason for rejection in rejections).items()
    )
    return (
        f"{len(rejections):,} of the {total_count:,} images of the expected scores cannot be "
        f"compared, since the model abstains on them: {reasons}"
    )


def _compute_file_probabilities(model: Model, paths: Sequence[Path]) -> list[float | Rejection]:
    engine = create_engine(model, "cpu", thread_count=1)

    def compute_probability(path: Path) -> float | Rejection:
        pixels = model.preprocessing.preprocess(_decode_file(path))
        return pixels if isinstance(pixels, Rejection) else _compute_probability(engine, pixels)

    with ThreadPoolExecutor(get_available_cpu_count()) as executor:
        return list(executor.map(compute_probability, paths))


def _compute_probability(engine: Engine, pixels: InputPixels | Rejection) -> float:
    if isinstance(pixels, Rejection):
        return np.nan
    [[negative_logit, positive_logit]] = engine.infer([pixels]).logits.tolist()
    return float(_compute_sigmoid(np.array(positive_logit - negative_logit)))


def _find_causes(
    model: Model, images: Sequence[DecodedImage], expected: _Probabilities
) -> list[str]:
    """Return the fewest changes that reproduce `expected`; none if no alternative does."""
    for change_count in range(_MAX_CHANGE_COUNT + 1):
        if matches := list(_iter_matches(model, images, expected, change_count)):
            return min(matches).causes
    return []


def _iter_matches(
    model: Model, images: Sequence[DecodedImage], expected: _Probabilities, change_count: int
) -> Iterator[_Match]:
    """Try each alternative with `change_count` changes to normalisation, channels and geometry."""
    own_geometry, *other_geometries = _iter_geometries(model.preprocessing)
    geometries_by_change_count = {0: [own_geometry], 1: other_geometries}
    for input_causes, variant, is_swapped in _iter_input_variants(model):
        if not (geometries := geometries_by_change_count.get(change_count - len(input_causes))):
            continue
        engine = create_engine(variant, "cpu", thread_count=1)
        for geometry in geometries:
            probabilities = (
                _compute_probability(engine, _swap_channels(pixels) if is_swapped else pixels)
                for pixels in map(geometry.preprocess, images)
            )
            for output_cause, difference in _match_outputs(probabilities, expected).items():
                causes = [*input_causes, *geometry.causes, output_cause]
                yield _Match(difference, list(filter(None, causes)))


def _match_outputs(probabilities: Iterator[float], expected: _Probabilities) -> dict[str, float]:
    """Return the largest difference under each of `_OUTPUT_CAUSES` that is within tolerance.

    `probabilities` is consumed only until all are refuted, usually by its first value.
    """
    differences = dict.fromkeys(_OUTPUT_CAUSES, 0.0)
    for probability, expected_probability in zip(probabilities, expected, strict=True):
        for cause in list(differences):
            difference = abs(_OUTPUT_CAUSES[cause](np.array(probability)) - expected_probability)
            differences[cause] = max(differences[cause], difference)
            if not difference <= PROBABILITY_TOLERANCE:
                del differences[cause]
        if not differences:
            break
    return differences


def _swap_channels(pixels: InputPixels | Rejection) -> InputPixels | Rejection:
    return pixels if isinstance(pixels, Rejection) else pixels[..., ::-1].copy()


def _iter_input_variants(model: Model) -> Iterator[tuple[list[str], Model, bool]]:
    """Yield the changes, a model with that normalisation, and whether to swap red and blue."""
    own = model.preprocessing.mean, model.preprocessing.std
    others = {
        _describe_normalisation(flags): values
        for flags, values in _NORMALISATIONS.items()
        if len(values[0]) == len(own[0]) and not np.allclose(values, own, atol=1e-4)
    }
    swap = "the channel order (RGB and BGR are swapped: change --channel-order)"
    for cause, (mean, std) in {"": own, **others}.items():
        causes = [cause] if cause else []
        yield causes, _replace_normalisation(model, mean, std), False
        if len(mean) == 1:
            continue
        yield [*causes, swap], _replace_normalisation(model, mean[::-1], std[::-1]), True
        if (mean, std) != (mean[::-1], std[::-1]):
            # OpenCV's BGR pixels, normalised as if they were RGB.
            reversed_swap = swap.replace(")", ", and reverse --mean and --std)")
            yield [*causes, reversed_swap], _replace_normalisation(model, mean, std), True


def _describe_normalisation(flags: str) -> str:
    suffix = "" if "--pixel-range" in flags else ", without --pixel-range"
    return f"the normalisation (give {flags}{suffix})"


def _replace_normalisation(model: Model, mean: _Channels, std: _Channels) -> Model:
    preprocessing = model.preprocessing.model_copy(update={"mean": mean, "std": std})
    return replace(model, config=model.config.model_copy(update={"preprocessing": preprocessing}))


def _iter_geometries(preprocessing: Preprocessing) -> Iterator[_Geometry]:
    """Yield the model's own geometry and depth, then the usual alternatives."""

    def create_geometry(causes: Sequence[str], **update: Any) -> _Geometry:
        return _Geometry(tuple(causes), preprocessing.model_copy(update=update).preprocess)

    yield create_geometry(())
    side_px = min(get_width_and_height(preprocessing.size_px))
    usual_resizes_px = (int(side_px / fraction + 1e-6) for fraction in _CROP_FRACTIONS)
    resizes_px = dict.fromkeys([preprocessing.resize_px, None, *usual_resizes_px])
    for resize_px, interpolation in product(resizes_px, _INTERPOLATIONS):
        causes = []
        if resize_px != preprocessing.resize_px:
            fix = f"give --resize {resize_px}" if resize_px else "omit --resize"
            causes.append(f"the resize and centre crop ({fix})")
        if interpolation != preprocessing.interpolation:
            causes.append(f"the interpolation (give --interpolation {interpolation})")
        if causes:
            keep_aspect_ratio = preprocessing.keep_aspect_ratio and isinstance(resize_px, tuple)
            yield create_geometry(
                causes,
                resize_px=resize_px,
                interpolation=interpolation,
                keep_aspect_ratio=keep_aspect_ratio,
            )
    if preprocessing.resize_px:
        rounding = "floor" if preprocessing.crop_rounding == "nearest" else "nearest"
        cause = f"the crop's offset (give --crop-rounding {rounding})"
        yield create_geometry([cause], crop_rounding=rounding)
    if preprocessing.keeps_depth:
        for bit_depth in _BIT_DEPTHS:
            cause = f"the value of white (give --bit-depth {bit_depth})"
            yield create_geometry([cause], bit_depth=bit_depth, intensity="bit-depth")
        cause = "the scaling of each image to its own range (give --intensity min-max)"
        yield create_geometry([cause], intensity="min-max")
