"""Streams of out-of-distribution distances that are built to raise a false drift alarm."""

import numpy as np

from demur_calibration.drift_reference import SUBPOPULATION_RATIO, DriftReference
from demur_calibration.monitoring.drift_test import MAX_CLUSTER_WEIGHT, DriftTest, Observation
from demur_core.score import Score

# Distances are uniform on [0, 1], so a distance is its own quantile.
RARE_CLASS_FRACTION = 0.03
BLANK_SCORE = Score.from_rejection("blank")
UNFAMILIAR_SCORE = Score.from_rejection("unfamiliar")


def make_observations(distances, groups=None):
    groups = [None] * len(distances) if groups is None else [f"{group:x}" for group in groups]
    return [
        Observation(Score(0, 1.0, ood_distance=distance), group)
        for distance, group in zip(np.asarray(distances).tolist(), groups, strict=True)
    ]


def find_alarm_index(test, observations):
    return next((index for index, item in enumerate(observations) if test.observe(item)), None)


def fit_uniform_reference(rng, image_count=1500):
    return DriftReference.fit(rng.random(image_count), rng.random(image_count) < 0.5)


def make_exact_reference(ratio=SUBPOPULATION_RATIO):
    """The lowest thresholds that an infinite calibration sample would give."""
    return DriftReference(
        thresholds=[
            {"distance": 1 - fraction / ratio, "max_tail_fraction": fraction}
            for fraction in (0.15, 0.35, 0.6, 0.8)
        ]
    )


# Each scenario returns a test and its stream. With `is_broken`, one safeguard is removed.


def simulate_farthest_tissue(rng, image_count, is_broken):
    """One endless run of a tissue that is the farthest fifth. Twin: no allowance for tissues."""
    distances = 1 - rng.random(image_count) / SUBPOPULATION_RATIO
    reference = make_exact_reference(1 if is_broken else SUBPOPULATION_RATIO)
    return DriftTest(reference), make_observations(distances)


def simulate_rare_class(rng, image_count, is_broken):
    """Only positives, which were the farthest 3% in calibration. Twin: no bound for each class."""
    distances = rng.random(3000)
    y_true = (distances > 1 - RARE_CLASS_FRACTION) & (not is_broken)
    stream = 1 - RARE_CLASS_FRACTION * rng.random(image_count)
    return DriftTest(DriftReference.fit(distances, y_true)), make_observations(stream)


def simulate_small_calibration(rng, image_count, is_broken):
    """The farthest tissue, after 100 calibration images. Twin: sample quantiles as thresholds."""
    distances = rng.random(100)
    reference = DriftReference.fit(distances, rng.random(100) < 0.5)
    if is_broken:
        thresholds = [
            each.model_copy(update={"distance": np.quantile(distances, each.distance)})
            for each in make_exact_reference().thresholds
        ]
        reference = DriftReference(thresholds=thresholds)
    stream = 1 - rng.random(image_count) / SUBPOPULATION_RATIO
    return DriftTest(reference), make_observations(stream)


def simulate_grouped_calibration(rng, image_count, is_broken):
    """As above, after 100 slides of 50 equal tiles. Twin: takes those tiles as independent."""
    groups = np.repeat(np.arange(100), 50)
    distances, y_true = rng.random(100)[groups], groups % 2 == 0
    reference = DriftReference.fit(distances, y_true, None if is_broken else groups)
    stream = 1 - rng.random(image_count) / SUBPOPULATION_RATIO
    return DriftTest(reference), make_observations(stream)


def simulate_ungrouped_slides(rng, image_count, is_broken):
    """Slides of 5 equal tiles, without `group`. Twin: slides of 50, beyond the stated length."""
    size = MAX_CLUSTER_WEIGHT * (10 if is_broken else 1)
    distances = np.repeat(rng.random(image_count // size), size)
    return DriftTest(make_exact_reference()), make_observations(distances)


def simulate_grouped_slides(rng, image_count, is_broken):
    """Slides of 1 to 200 equal tiles, four at a time. Twin: ignores `group`."""
    groups = np.repeat(np.arange(image_count), rng.integers(1, 201, image_count))[:image_count]
    groups = groups[np.argsort(groups // 4 + rng.random(image_count))]
    distances = rng.random(image_count)[groups]
    observations = make_observations(distances, None if is_broken else groups)
    return DriftTest(make_exact_reference()), observations


def simulate_glass(rng, image_count, is_broken):
    """Only glass, of which 8% is unfamiliar debris. Twin: skips the blank tiles."""
    is_debris = rng.random(image_count) < 0.08
    is_debris = is_debris[is_debris] if is_broken else is_debris
    scores = [UNFAMILIAR_SCORE if flag else BLANK_SCORE for flag in is_debris]
    return DriftTest(make_exact_reference()), list(map(Observation, scores))


SCENARIOS = [
    simulate_farthest_tissue,
    simulate_rare_class,
    simulate_small_calibration,
    simulate_grouped_calibration,
    simulate_ungrouped_slides,
    simulate_grouped_slides,
    simulate_glass,
]


def count_alarms(scenario, run_count, image_count, is_broken):
    """The number of seeded runs in which the test fires."""
    runs = (
        scenario(np.random.default_rng(seed), image_count, is_broken) for seed in range(run_count)
    )
    return sum(find_alarm_index(*run) is not None for run in runs)
