"""Forecasts of the trade-off between targets and coverage. They are not guaranteed.

Only a pilot split of the table is used, so the remaining rows stay valid for calibration.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from demur_calibration.attempt_log import Attempt
from demur_calibration.calibrate import build_attempt
from demur_calibration.dataset import (
    CalibrationDataset,
    build_dataset,
    get_group_column,
    read_group_ids,
    read_group_indices,
    require_unit,
)
from demur_calibration.fingerprints import Fingerprints
from demur_calibration.options import CalibrationOptions
from demur_calibration.planning.forecasts import Forecast
from demur_calibration.planning.populations import PilotPopulation
from demur_calibration.search.method import Method
from demur_calibration.tables.score_table import ScoreTable
from demur_calibration.tables.table import Table
from demur_calibration.targets import PolicySpec
from demur_calibration.validation import Bools, encode_categories
from demur_core.errors import BadInput

PILOT_FRACTION = 1 / 4
TRIAL_COUNT = 20
_TOLERANCE_FACTORS = (0.5, 1, 2, 4)


def split_pilot(table: ScoreTable, options: CalibrationOptions) -> tuple[ScoreTable, ScoreTable]:
    """Split `table` deterministically into the pilot and the remaining rows.

    Raises:
        UnitRequiredError: The unit of independence is not stated.
        BadInput: The pilot lacks a class, or no row remains.
    """
    require_unit(table.source, options.group_by, options.unit)
    is_pilot = _compute_pilot_mask(table, options)
    pilot, remainder = _select_rows(table, is_pilot), _select_rows(table, ~is_pilot)
    if len(set(pilot.y_true)) < 2 or not len(remainder):
        raise BadInput("there are too few rows, or groups, for a pilot split with both classes")
    return pilot, remainder


def compute_forecasts(
    pilot: ScoreTable, remainder: ScoreTable, options: CalibrationOptions
) -> list[Forecast]:
    """Forecast the requested targets, and stricter and looser variants of them.

    Args:
        pilot: The rows that are resampled.
        remainder: The rows left for calibration. Only their unit count is used.
        options: The targets and the method.

    Raises:
        BadInput: `options` has `best` or named policies.
    """
    requested_spec, dataset = _get_requested_spec(options), _build_dataset(pilot, options)
    if column := dataset.data.group_column:
        unit_count = int(read_group_indices(remainder.source, column).max()) + 1
    else:
        unit_count = len(remainder)
    population, method = PilotPopulation(dataset.sample, dataset.unit), Method.from_options(options)
    coverages_by_spec: dict[PolicySpec, list[float]] = {
        spec: [] for spec in _iter_spec_variants(requested_spec)
    }
    for trial in range(TRIAL_COUNT):
        sample = population.draw_sample(unit_count, np.random.default_rng(trial))
        for spec, coverages in coverages_by_spec.items():
            if policy := method.find_policy(sample, spec, dataset.unit):
                coverages.append(policy.coverage)
    return [
        Forecast(
            levels={target.metric.name: target.level for target in spec.targets},
            is_asked=spec == requested_spec,
            certified=len(coverages),
            coverage=float(np.mean(coverages)) if coverages else None,
        )
        for spec, coverages in coverages_by_spec.items()
    ]


def build_exploration_attempts(
    table: ScoreTable, pilot: ScoreTable, options: CalibrationOptions
) -> tuple[list[Attempt], Fingerprints | None]:
    """Return each forecast as an attempt on `pilot`, and the pilot's image fingerprints.

    A calibration that includes pilot rows then counts these attempts in its total δ; one on the
    remaining rows of `table` does not.
    """
    dataset, method = _build_dataset(pilot, options), Method.from_options(options)
    specs = _iter_spec_variants(_get_requested_spec(options))
    attempts = [build_attempt(dataset, spec, method) for spec in specs]
    if dataset.signature.fingerprints is None:
        # A sketch of confidences can miss the pilot within the whole table; this hash cannot.
        update = {"hash": _build_dataset(table, options).data.hash}
        attempts = [attempt.model_copy(update=update) for attempt in attempts]
    return attempts, dataset.signature.fingerprints


def _compute_pilot_mask(table: ScoreTable, options: CalibrationOptions) -> Bools:
    """Select rows by a hash of their group id, else their image hash, else their index.

    The split ignores labels, is reproducible, and never divides a group or a duplicated image.
    """
    if column := get_group_column(table.source, options.group_by, options.unit):
        raw_ids = read_group_ids(table.source, column)
        group_ids, indices = encode_categories(raw_ids, column, table.y_true)
        keys = [group_ids[index] for index in indices]
    else:
        hashes = table.source.get_optional_text("image_hash").str.to_lowercase()
        # Blank tiles have equal hashes, but are independent samples.
        is_scored = np.isfinite(table.confidence)
        keys = [key if key and is_scored[row] else str(row) for row, key in enumerate(hashes)]
    first_bytes = [hashlib.sha256(f"pilot {key}".encode()).digest()[0] for key in keys]
    return np.array(first_bytes) < 256 * PILOT_FRACTION


def _get_requested_spec(options: CalibrationOptions) -> PolicySpec:
    if options.best or options.policy:
        raise BadInput("an exploration takes only targets: policy and best are not supported")
    return options.parse_policy_specs()["default"]


def _build_dataset(table: ScoreTable, options: CalibrationOptions) -> CalibrationDataset:
    return build_dataset(
        table,
        options.kind,
        options.group_by,
        options.unit,
        options.subgroup,
        site_column=options.strictest_site,
    )


def _iter_spec_variants(spec: PolicySpec) -> Iterator[PolicySpec]:
    for factor in _TOLERANCE_FACTORS:
        targets = tuple(target.with_tolerance(factor * target.tolerance) for target in spec.targets)
        if factor == 1:
            yield spec
        elif all(0 < target.level < 1 for target in targets):
            yield PolicySpec(targets)


def _select_rows(table: ScoreTable, rows: Bools) -> ScoreTable:
    return replace(
        table,
        y_true=table.y_true[rows],
        y_pred=table.y_pred[rows],
        confidence=table.confidence[rows],
        source=Table(table.source.frame.filter(rows), table.source.line_numbers[rows]),
    )
