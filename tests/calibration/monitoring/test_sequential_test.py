"""The sequential test. Simulated rates equal their tolerance, which maximises false alarms."""

import itertools
import json
import math
from dataclasses import replace
from pathlib import Path
from random import Random
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from scipy.stats import binom

from demur_calibration.certificate import Certificate
from demur_calibration.metrics import METRICS, NEGATIVE_CELLS, POSITIVE_CELLS
from demur_calibration.monitoring.sampling_unit import AuditedImage, Unit
from demur_calibration.monitoring.sequential_test import Monitor, MonitorState
from tests.support.audit_streams import (
    BOTH_BOUNDS,
    FN,
    FNR_BOUND,
    FP,
    OPEN_GROUPS,
    PPV_BOUND,
    SCENARIOS,
    TN,
    TP,
    Scenario,
    count_units_until_alarm,
    generate_images,
    generate_slides,
    hide_true_negatives,
    make_policy,
)

LEVEL, RUN_COUNT = 0.1, 40
MAX_ALARM_COUNT = binom.ppf(0.999, RUN_COUNT, LEVEL)
# Enough sampled units for each twin to fail.
UNIT_COUNTS = dict.fromkeys(SCENARIOS, 600) | {
    "rare large slides": 300,
    "raised size limit": 300,
    "mixed traffic": 100,
    "late images": 200,
    "partly grouped patients": 200,
    "uneven patients": 200,
    "stated prevalence with groups": 200,
    "stated prevalence": 1500,
}
RELEASED_CERTIFICATES = Path(__file__).parents[2] / "released/0.1.0/certificates"


def observe_all(monitor, units):
    for time, unit in enumerate(units, start=monitor.state.unit_count):
        monitor.observe(unit, time)
    return monitor


def get_pause_reasons(monitor, next_unit_at=0):
    return [pause.reason for pause in monitor.get_pauses(next_unit_at)]


@pytest.mark.parametrize("name", SCENARIOS)
def test_false_alarms_stay_within_the_level_and_a_broken_twin_exceeds_it(name):
    scenario, twin = SCENARIOS[name]
    assert scenario.count_alarms(LEVEL, RUN_COUNT, UNIT_COUNTS[name]) <= MAX_ALARM_COUNT
    assert twin.count_alarms(LEVEL, RUN_COUNT, UNIT_COUNTS[name]) > 2 * MAX_ALARM_COUNT


@pytest.mark.parametrize(
    "scenario",
    [
        Scenario(make_policy(BOTH_BOUNDS), lambda random: generate_images(random, fnr=0.1)),
        Scenario(make_policy(FNR_BOUND), lambda random: generate_slides(random, fnr=0.1)),
        Scenario(make_policy(FNR_BOUND, "slide"), lambda random: generate_slides(random, fnr=0.1)),
        Scenario(make_policy(PPV_BOUND), lambda random: generate_images(random, fpr=0.1)),
        Scenario(
            make_policy(PPV_BOUND),
            lambda random: hide_true_negatives(generate_images(random, fpr=0.1), random, 0.05),
        ),
    ],
    ids=["images", "slides by image", "slides by slide", "prevalence", "unknown labels"],
)
def test_a_doubled_error_rate_raises_an_alarm(scenario):
    assert scenario.count_alarms(LEVEL, run_count=5, max_unit_count=10_000) == 5


def test_groups_of_one_alarm_as_fast_as_ungrouped_images():
    for is_group in (False, True):
        misses = itertools.repeat(Unit([FN], is_group))
        assert count_units_until_alarm(Monitor(make_policy(FNR_BOUND)), misses, 100) == 5


@pytest.mark.parametrize(
    "name", ["rare large slides", "large slides at the limit of condition 2", "raised size limit"]
)
def test_scenarios_with_oversized_groups_are_mostly_tested(name):
    assert SCENARIOS[name][0].measure_tested_fraction(300) > 0.5


def test_waiting_for_open_unsampled_groups_keeps_the_level():
    max_alarm_count = binom.ppf(0.999, 200, 0.01)
    assert OPEN_GROUPS.count_alarms(0.01, 200, 10) <= max_alarm_count
    twin = replace(OPEN_GROUPS, waits_for_open_groups=False)
    assert twin.count_alarms(0.01, 200, 10) > 2 * max_alarm_count


def test_oversized_group_pauses_until_its_deadline_and_names_its_key():
    monitor = observe_all(Monitor(make_policy(FNR_BOUND)), [Unit([FN])] * 4)
    monitor.record_group(65, started_at=3, pause_until=9, key_id="scanner")
    [pause] = monitor.get_pauses(9)
    assert (pause.reason, pause.until.timestamp(), pause.key) == ("group_too_large", 9, "scanner")
    assert "65 images" in pause.detail
    assert monitor.e_value < 1
    assert (monitor.get_pauses(10), monitor.size_limit) == ([], 64)
    misses = itertools.repeat(Unit([FN] * 64, True))
    assert count_units_until_alarm(monitor, misses, 100) == 6 + 1 + 5


def test_size_limit_rises_to_keep_the_largest_group_within_condition_2():
    monitor = Monitor(make_policy(FNR_BOUND))
    monitor.record_audit_rate(0.02, at=-1)
    monitor.record_group(3555, started_at=-1, pause_until=-1)
    assert monitor.size_limit == 64
    assert observe_all(monitor, [Unit([FN] * 64, True)] * 4).e_value > 1
    monitor.record_audit_rate(0.1, at=4)
    assert (monitor.size_limit, monitor.e_value < 1) == (320, True)
    monitor.record_audit_rate(0.02, at=5)
    assert monitor.size_limit == 320


def test_replay_does_not_restore_the_first_start_time():
    monitor = Monitor(make_policy(FNR_BOUND))
    monitor.record_group(2, started_at=-1, pause_until=-1)
    replayed = Monitor(make_policy(FNR_BOUND), scope=monitor.scope.model_copy(deep=True))
    units = [Unit([FN] * 64, True)] * 3
    assert observe_all(replayed, units).state == observe_all(monitor, units).state


def test_label_that_replaced_unknown_changes_only_targets_without_a_prevalence():
    def get_e_values(image):
        images = [TN, TP, FP, image, FP, TP, FP, TP]
        monitor = Monitor(make_policy(FNR_BOUND | PPV_BOUND))
        observe_all(monitor, [Unit([each]) for each in images])
        return [status.evidence for status in monitor.get_target_statuses(0)]

    unknown, known = get_e_values(AuditedImage(0, None)), get_e_values(FN)
    assert unknown[0] < known[0]
    assert unknown[1:] != known[1:]
    assert get_e_values(replace(FN, was_unknown=True)) == [known[0], *unknown[1:]]


def test_target_at_a_stated_prevalence_is_tested_again_after_a_group():
    monitor = Monitor(make_policy(PPV_BOUND))
    monitor.record_group(2, started_at=-1, pause_until=49)
    units = itertools.cycle([Unit([FP]), Unit([TP])])
    assert 50 < count_units_until_alarm(monitor, units, 200) < 100


def test_group_size_does_not_limit_bounds_on_patients():
    monitor = Monitor(make_policy(FNR_BOUND, "patient"))
    assert count_units_until_alarm(monitor, itertools.repeat(Unit([FN] * 2000, True)), 100) == 5
    assert get_pause_reasons(monitor) == []


def test_groups_pause_only_the_targets_at_a_stated_prevalence():
    monitor = Monitor(make_policy(FNR_BOUND | PPV_BOUND))
    assert count_units_until_alarm(monitor, itertools.repeat(Unit([FN] * 30, True)), 100)
    assert get_pause_reasons(monitor) == ["groups_at_stated_prevalence"]
    assert [status.paused for status in monitor.get_target_statuses(0)] == [False, True, True]


def test_a_pause_discards_evidence_and_then_ends():
    monitor = observe_all(Monitor(make_policy(FNR_BOUND)), [Unit([FN])] * 4)
    monitor.pause("late_images", until=9)
    assert get_pause_reasons(monitor, next_unit_at=9) == ["late_images"]
    assert get_pause_reasons(monitor, next_unit_at=10) == []
    # Six units fall in the pause; the start time of the seventh is dropped.
    assert count_units_until_alarm(monitor, itertools.repeat(Unit([FN])), 100) == 6 + 1 + 5


def test_long_valid_run_does_not_mask_later_shift():
    monitor, random = Monitor(make_policy(BOTH_BOUNDS)), Random(0)
    assert count_units_until_alarm(monitor, generate_images(random, 0.01, 0.005), 50_000) is None
    assert count_units_until_alarm(monitor, generate_images(random, 0.1, 0.005), 5000)
    assert monitor.max_e_value_hypothesis.startswith("fnr")


def test_alarm_names_the_violating_subgroup():
    counts = make_policy(FNR_BOUND).counts
    monitor = Monitor(make_policy(FNR_BOUND, subgroups={"site=a": counts, "site=b": counts}))
    images = [AuditedImage(1, 1, {"site=a"})] * 50 + [AuditedImage(0, 1, {"site=b"})]
    assert count_units_until_alarm(monitor, (Unit([i]) for i in itertools.cycle(images)), 2000)
    assert monitor.max_e_value_hypothesis.endswith("in site=b")


def test_the_expected_e_value_is_exactly_one_on_the_tolerance():
    expected = 0
    for outcomes in itertools.product([(FN, 0.015), (TP, 0.285), (TN, 0.7)], repeat=5):
        monitor = observe_all(Monitor(make_policy(FNR_BOUND)), [Unit([i]) for i, _ in outcomes])
        expected += monitor.e_value * math.prod(probability for _, probability in outcomes)
    assert expected == pytest.approx(1)


def test_unsampled_group_sizes_keep_the_expected_e_value_at_most_one():
    # Single images are all missed, and groups of 50 bring the FNR to its bound.
    audit_rate, group_probability = 0.02, 0.95 / (0.95 + 0.05 * 50)
    outcomes = [
        (unit, is_sampled, probability * (audit_rate if is_sampled else 1 - audit_rate))
        for unit, probability in [
            (Unit([FN]), 1 - group_probability),
            (Unit([TP] * 50, True), group_probability),
        ]
        for is_sampled in (True, False)
    ]
    expected = 0
    for sequence in itertools.product(outcomes, repeat=5):
        monitor = Monitor(make_policy(FNR_BOUND))
        for time, (unit, is_sampled, _) in enumerate(sequence):
            monitor.record_group(len(unit.images), time, time)
            if is_sampled:
                monitor.observe(unit, time)
        expected += monitor.e_value * math.prod(probability for *_, probability in sequence)
    assert expected <= 1


_ANSWERS, _CLASSES = st.sampled_from([0, 1, None]), st.sampled_from([0, 1])
_IMAGES = st.tuples(_ANSWERS, _CLASSES, st.booleans())


def make_bounds(metric, **fields):
    return {metric: {"at_least" if METRICS[metric].higher_is_better else "at_most": 0.4} | fields}


def make_unit_pair(group):
    """The unit with all its labels, and with the marked ones unknown."""
    known = [AuditedImage(answer, y_true) for answer, y_true, _ in group]
    hidden = [AuditedImage(answer, None if hide else y_true) for answer, y_true, hide in group]
    return Unit(known, True), Unit(hidden, True)


@given(
    st.sampled_from(sorted(METRICS)),
    st.sampled_from(["image", "patient"]),
    st.lists(st.lists(_IMAGES, min_size=1), max_size=8),
)
def test_an_unknown_label_never_adds_evidence(metric, unit, groups):
    pairs = list(map(make_unit_pair, groups))
    known, hidden = (
        observe_all(Monitor(make_policy(make_bounds(metric), unit)), [p[index] for p in pairs])
        for index in (0, 1)
    )
    assert 0 < hidden.e_value <= known.e_value * (1 + 1e-9)


@given(
    st.sampled_from(sorted(name for name in METRICS if METRICS[name].depends_on_prevalence)),
    st.sampled_from([("image", 1), ("patient", 4)]),
    st.data(),
)
def test_unknown_labels_never_raise_the_bet_of_a_step_at_a_stated_prevalence(metric, unit, data):
    name, max_size = unit
    groups = data.draw(st.lists(st.lists(_IMAGES, min_size=1, max_size=max_size), max_size=8))
    pairs = list(map(make_unit_pair, [*groups, [(0, 0, False)], [(1, 1, False)]]))
    known, hidden = zip(*pairs, strict=True)
    monitor = Monitor(make_policy(make_bounds(metric, prevalence=[0.2, 0.2]), name))
    [state] = monitor.state.hypotheses.values()
    state.e_process.add_start_weight(1)
    for time, next_unit in enumerate(hidden):
        if not state.totals.observations:
            monitor.observe(next_unit, time)
    failing, among = METRICS[metric].failure_cells, METRICS[metric].denominator_cells
    tolerance = 0.6 if METRICS[metric].higher_is_better else 0.4
    excess = max_successes = 0
    for y_true, (weight, class_cells) in enumerate([(0.8, NEGATIVE_CELLS), (0.2, POSITIVE_CELLS)]):
        cells = select_unbiased_cells(known, hidden, y_true, is_pooled=name == "image")
        excess += weight * fmean((c in failing) - tolerance * (c in among) for c in cells)
        max_successes += weight * bool(class_cells & among - failing)
    expected = 1 + state.e_process.betting_fractions[-1] * excess / max_successes
    if known == hidden:
        assert state.e_process.wealth[-1] == pytest.approx(expected)
    assert 0 < state.e_process.wealth[-1] <= expected + 1e-9


def select_unbiased_cells(known, hidden, y_true, is_pooled):
    """The cells of a class that the first step would average if all labels were known."""
    by_unit = [[i.get_cell(y_true) for i in unit.images if i.y_true == y_true] for unit in known]
    if not is_pooled:
        return next(filter(None, by_unit))
    end = next(i for i, unit in enumerate(hidden) if unit.images[0].y_true == 1 - y_true)
    return [cell for cells in by_unit[:end] for cell in cells] or next(filter(None, by_unit))


def test_a_stored_monitor_continues_unchanged():
    policy = make_policy(BOTH_BOUNDS | PPV_BOUND)
    continuous, restored = Monitor(policy), Monitor(policy)
    images = Random(0).choices([TN, FP, FN, TP, AuditedImage(0, None)], k=200)
    for time, image in enumerate(images):
        continuous.observe(Unit([image]), time)
        restored = Monitor(
            policy, MonitorState.model_validate_json(restored.state.model_dump_json())
        )
        restored.observe(Unit([image]), time)
    assert restored.state == continuous.state


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("by-patient", ["fnr<=0.3", "fnr<=0.3 in site=a", "fnr<=0.3 in site=b"]),
        ("prevalence", ["ppv>=0.6 at a prevalence of 20%", "ppv>=0.6 at a prevalence of 40%"]),
        ("best", ["risk<=0.122", "coverage>=0.5"]),
    ],
)
def test_stored_keys_are_those_of_the_first_release(name, expected):
    [policy] = Certificate.load(RELEASED_CERTIFICATES / f"{name}.json").policies.values()
    stored = json.loads(Monitor(policy).state.model_dump_json())
    assert list(stored["claims"]) == expected
    assert stored["claims"][expected[0]].keys() == {"wager", "seen", "pools"}
    assert stored["claims"][expected[0]]["wager"].keys() == {"stakes", "wealth", "started"}


def test_an_unknown_stored_key_is_an_error():
    with pytest.raises(ValidationError, match="evidence"):
        MonitorState.model_validate_json('{"evidence": 3}')


def test_bounds_on_patients_leave_out_ungrouped_images():
    monitor = observe_all(Monitor(make_policy(FNR_BOUND, "patient")), [Unit([FN])])
    assert (monitor.state.unit_count, monitor.state.ungrouped_count, monitor.e_value) == (0, 1, 1)
