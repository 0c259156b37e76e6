"""Simulated traffic with known true rates, designed to provoke false alarms.

A stream yields one event for each time step: a unit, or the pause reason of an image that joins
no unit. "late_images" refers to the preceding group.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain, islice
from random import Random

from demur_calibration.monitoring.sampling_unit import AuditedImage, Unit
from demur_calibration.monitoring.sequential_test import Monitor, MonitorState
from demur_calibration.policy import Policy

TN, FP, FN, TP = (AuditedImage(answer, y_true) for y_true in (0, 1) for answer in (0, 1))
FNR, FPR = 0.05, 0.02
FNR_BOUND = {"fnr": {"at_most": FNR}}
BOTH_BOUNDS = FNR_BOUND | {"fpr": {"at_most": FPR}}
# With an FNR and an FPR of 5%, the PPV is exactly 0.5 at a prevalence of 5%.
PPV_BOUND = {"ppv": {"at_least": 0.5, "prevalence": [0.05, 0.2]}}
DEFAULT_AUDIT_RATE = 0.02
_CELLS = ("tn", "fp", "fn", "tp", "abstained_negative", "abstained_positive")


def make_policy(bounds, unit="image", **fields):
    return Policy.model_validate(
        {
            "thresholds": {"negative": 0.9, "positive": 0.9},
            "bounds": bounds,
            "counts": dict.fromkeys(_CELLS, 1),
            "delta": 0.005,
            "unit": unit,
            **fields,
        }
    )


def generate_images(random, fnr=FNR, fpr=FPR, prevalence=0.3):
    while True:
        if random.random() < prevalence:
            yield Unit([FN if random.random() < fnr else TP])
        else:
            yield Unit([FP if random.random() < fpr else TN])


def generate_groups_of_one(random, fnr=FNR, fpr=FPR):
    return (Unit(unit.images, is_group=True) for unit in generate_images(random, fnr, fpr))


def generate_slides(random, fnr=FNR, fpr=FPR):
    """Slides of 1 to 40 tiles, which are all correct or all wrong."""
    for unit in generate_images(random, fnr, fpr):
        yield Unit(unit.images * random.randint(1, 40), is_group=True)


def generate_uneven_patients(random):
    """The average patient's FNR is on its bound, but missed patients have most of the tiles."""
    while True:
        yield Unit([FN] * 60 if random.random() < FNR else [TP] * 2, is_group=True)


def generate_rare_large_slides(random, probability=0.01, size=2000):
    """The FNR by image is on its bound only because of rare, large slides without errors."""
    small_positive_tiles = (1 - probability) * 0.3 * 20.5
    fnr = FNR * (1 + probability * size / small_positive_tiles)
    large = Unit([TP] * size, is_group=True)
    for small in generate_slides(random, fnr):
        yield large if random.random() < probability else small


def generate_mixed_traffic(random):
    """Ungrouped images have an FNR of 20%. Groups without errors bring it down to its bound."""
    while True:
        if random.random() < 1 / 11:
            yield Unit([TP] * 30, is_group=True)
        else:
            yield Unit([FN if random.random() < 0.2 else TP])


def generate_missed_singles(random, group_size):
    """Ungrouped images are all missed. Groups without errors bring the FNR down to its bound."""
    group, single = Unit([TP] * group_size, is_group=True), Unit([FN])
    group_probability = (1 - FNR) / (1 - FNR + FNR * group_size)
    while True:
        yield group if random.random() < group_probability else single


def generate_small_missed_tumors(random):
    """By image, the FNR and the FPR are 5%. Half of the tumors are small, and are missed."""
    for unit in generate_images(random, fnr=0.5, fpr=0.05):
        yield Unit(unit.images * {FN: 2, TP: 38}.get(unit.images[0], 10), is_group=True)


def generate_late_images(random):
    """First images have an FNR of 20%. Three late ones without errors bring it to its bound."""
    for unit in generate_images(random, fnr=0.2, prevalence=1):
        yield Unit(unit.images, is_group=True)
        yield "late_images"


def generate_partly_grouped_patients(random):
    """The FNR is on its bound, but three in four patients without an error name no group."""
    for unit in generate_images(random, prevalence=1):
        is_grouped = unit.images == [FN] or random.random() < 0.25
        yield Unit(unit.images, is_group=True) if is_grouped else "ungrouped_images"


def hide_true_negatives(units, random, probability=0.6):
    """Some true negatives are labelled `unknown`, which raises the FPR of the known ones."""
    for unit in units:
        is_hidden = unit.images[0] == TN and random.random() < probability
        yield (
            replace(unit, images=[AuditedImage(0, None)] * len(unit.images)) if is_hidden else unit
        )


# The functions below break the monitor on purpose.


def split_into_tiles(units):
    return (Unit([image]) for unit in units for image in unit.images)


def sort_errors_first(units, backlog=500):
    while True:
        yield from sorted(islice(units, backlog), key=lambda unit: unit.images[0] in (TN, TP))


def drop_unknown(units):
    return (unit for unit in units if unit.images[0].y_true is not None)


def drop_pauses(events):
    return (event for event in events if isinstance(event, Unit))


def drop_large_slides(units):
    return (unit for unit in units if len(unit.images) <= 64)


def mark_as_groups(units):
    return (replace(unit, is_group=True) for unit in units)


@dataclass(frozen=True)
class Scenario:
    """A policy, its traffic, and when the monitor learns of it. Times are in steps.

    A group's size is known only when its `window` closes. Its late images arrive `late_delay`
    steps after that. The two flags break the monitor when they are false.
    """

    policy: Policy
    generate: Callable
    audit_rate: float = 1
    window: int = 20
    late_delay: int = 0
    waits_for_open_groups: bool = True
    records_audit_rate: bool = True

    def iter_observations(self, monitor, random):
        """Run `monitor` on the traffic, and yield the start of each unit that it has observed."""
        open_groups, late_arrivals, sampled = deque(), deque(), deque()
        if self.records_audit_rate:
            monitor.record_audit_rate(self.audit_rate, at=-1)
        for now, event in enumerate(self.generate(random), start=monitor.state.unit_count):
            if event == "late_images":
                late_arrivals.append(now + self.window + self.late_delay)
            elif isinstance(event, str):
                monitor.pause(event, until=now + self.window)
            else:
                if event.is_group:
                    open_groups.append((now, len(event.images)))
                if self.audit_rate == 1 or random.random() < self.audit_rate:
                    sampled.append((now, event))
            while open_groups and open_groups[0][0] + self.window <= now:
                started_at, image_count = open_groups.popleft()
                monitor.record_group(image_count, started_at, pause_until=now + self.window)
            while late_arrivals and late_arrivals[0] <= now:
                monitor.pause("late_images", until=late_arrivals.popleft() + self.window)
            while sampled and self._is_observable(*sampled[0], now, open_groups):
                started_at, unit = sampled.popleft()
                monitor.observe(unit, started_at)
                yield started_at

    def _is_observable(self, started_at, unit, now, open_groups):
        is_open = unit.is_group and now < started_at + self.window
        follows_open_group = open_groups and open_groups[0][0] < started_at
        return not (is_open or (follows_open_group and self.waits_for_open_groups))

    def count_units_until_alarm(self, monitor, random, max_unit_count):
        """The sampled units until an alarm; None if there is none in `max_unit_count`."""
        observations = islice(self.iter_observations(monitor, random), max_unit_count)
        return next((n for n, _ in enumerate(observations, 1) if monitor.has_alarm), None)

    def count_alarms(self, level, run_count, max_unit_count):
        monitors = (Monitor(self.policy, MonitorState(level=level)) for _ in range(run_count))
        return sum(
            self.count_units_until_alarm(monitor, Random(seed), max_unit_count) is not None
            for seed, monitor in enumerate(monitors)
        )

    def measure_tested_fraction(self, unit_count):
        """The fraction of sampled units that are outside any pause, in one run."""
        monitor = Monitor(self.policy)
        observations = islice(self.iter_observations(monitor, Random(0)), unit_count)
        return sum(not monitor.get_pauses(started_at) for started_at in observations) / unit_count


def count_units_until_alarm(monitor, units, max_unit_count):
    """As the method of `Scenario`, if all `units` are sampled and their sizes known at once."""
    scenario = Scenario(None, lambda _: units, window=0)
    return scenario.count_units_until_alarm(monitor, None, max_unit_count)


def _generate_unknown_images(random):
    return hide_true_negatives(generate_images(random, 0.05, 0.05), random)


def _generate_unknown_slides(random):
    return hide_true_negatives(generate_slides(random, 0.05, 0.05), random)


def _break(scenario, transform):
    return replace(scenario, generate=lambda random: transform(scenario.generate(random)))


def _build_scenarios():
    by_image, by_patient = make_policy(BOTH_BOUNDS), make_policy(BOTH_BOUNDS, "patient")
    ppv_by_image, ppv_by_slide = make_policy(PPV_BOUND), make_policy(PPV_BOUND, "slide")
    images, slides = Scenario(by_image, generate_images), Scenario(by_image, generate_slides)
    patients = Scenario(by_patient, generate_uneven_patients)
    large = Scenario(by_image, generate_rare_large_slides, DEFAULT_AUDIT_RATE)
    # Condition 2 covers a mean size of 284 at this audit rate.
    borderline = Scenario(
        by_image, lambda random: generate_rare_large_slides(random, 0.05, 280), 0.25, window=5
    )
    # One slide has arrived already, and has raised the size limit to 360.
    first_slide = [Unit([TP] * 2000, is_group=True)]
    raised = Scenario(
        by_image, lambda random: chain(first_slide, generate_missed_singles(random, 2000)), 0.2
    )
    mixed = Scenario(by_image, generate_mixed_traffic, DEFAULT_AUDIT_RATE)
    late = Scenario(by_image, generate_late_images)
    partly_grouped = Scenario(by_patient, generate_partly_grouped_patients)
    rare = Scenario(ppv_by_image, lambda random: generate_images(random, 0.05, 0.05, 0.02))
    risk_bound = {"risk": {"at_most": 0.05, "prevalence": [0.2, 0.2]}}
    tumors = Scenario(make_policy(risk_bound), generate_small_missed_tumors)
    unknown_images = Scenario(ppv_by_image, _generate_unknown_images)
    unknown_slides = Scenario(ppv_by_slide, _generate_unknown_slides)
    return {
        "single images": (images, _break(images, sort_errors_first)),
        "correlated tiles": (slides, _break(slides, split_into_tiles)),
        "uneven patients": (patients, replace(patients, policy=by_image)),
        "rare large slides": (large, _break(large, drop_large_slides)),
        "large slides at the limit of condition 2": (
            borderline,
            _break(borderline, drop_large_slides),
        ),
        "raised size limit": (raised, replace(raised, records_audit_rate=False)),
        "mixed traffic": (mixed, replace(_break(mixed, mark_as_groups), policy=by_patient)),
        "late images": (late, _break(late, drop_pauses)),
        "partly grouped patients": (partly_grouped, _break(partly_grouped, drop_pauses)),
        "stated prevalence": (rare, replace(rare, policy=make_policy({"ppv": {"at_least": 0.5}}))),
        "stated prevalence with groups": (
            tumors,
            replace(tumors, policy=make_policy(risk_bound, "slide")),
        ),
        "unknown labels of images": (unknown_images, _break(unknown_images, drop_unknown)),
        "unknown labels of slides": (unknown_slides, _break(unknown_slides, drop_unknown)),
    }


SCENARIOS = _build_scenarios()
"""By name: a policy whose rates are exactly on their bounds, and a twin with a broken monitor."""

OPEN_GROUPS = Scenario(
    make_policy(FNR_BOUND),
    lambda random: generate_missed_singles(random, 50),
    DEFAULT_AUDIT_RATE,
    window=500,
)
"""Groups that stay open while ten units are sampled. Any false alarm comes in the first ten."""
