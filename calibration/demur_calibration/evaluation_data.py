"""Held-out data for an evaluation, grouped as the certificate under test requires."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, Self

import numpy as np
from pydantic import PositiveInt, model_validator

from demur_calibration.certificate import Certificate
from demur_calibration.dataset import (
    PATIENT_COLUMN,
    SUBDIRECTORY_COLUMN,
    CalibrationDataset,
    build_dataset,
    get_group_column,
    require_unit,
)
from demur_calibration.sample import Sample
from demur_calibration.tables.column_text import normalize_column_name
from demur_calibration.tables.image_manifest import ScoringModel
from demur_calibration.tables.score_table import ScoreTable
from demur_calibration.tables.table import Table
from demur_core.base_model import BaseOptions
from demur_core.errors import BadInput


class GroupingOptions(BaseOptions):
    """How the rows of a test table depend on each other."""

    group_by: str | None = None
    unit: Literal["image"] | None = None
    max_group_size: PositiveInt | None = None
    """The maximum number of images in any group of the test population."""

    @model_validator(mode="after")
    def _check_one_unit(self) -> Self:
        if self.group_by and self.unit:
            raise ValueError("give either a column to group by or the unit image, not both")
        return self


def resolve_test_group_column(
    certificate: Certificate, table: Table, options: GroupingOptions
) -> str | None:
    """Return the column that groups a test table, or None if its images are independent.

    A certificate by group states the unit itself, if the table has its column.

    Raises:
        BadInput: The unit is not stated, or `options` do not fit the certificate.
    """
    group_by = options.group_by
    if certified_column := certificate.data.group_column:
        prefix = f"the certificate bounds the average {certificate.unit}'s rate"
        if options.unit or options.max_group_size:
            raise BadInput(f"{prefix}, so `unit=image` and `max_group_size` do not apply")
        candidates = [certified_column]
        if certificate.unit == PATIENT_COLUMN or certified_column == SUBDIRECTORY_COLUMN:
            candidates.append(PATIENT_COLUMN)
        group_by = group_by or next((name for name in candidates if name in table), candidates[0])
        if group_by not in table and normalize_column_name(group_by) != SUBDIRECTORY_COLUMN:
            raise BadInput(
                f"{prefix}, but the table has no column {group_by}: add it, or name its column "
                "with `group_by`"
            )
    require_unit(table, group_by, options.unit)
    column = get_group_column(table, group_by, options.unit)
    if options.max_group_size and not column:
        raise BadInput("`max_group_size` needs groups: give `group_by`, or a patient column")
    return column


def build_test_dataset(
    certificate: Certificate,
    table: ScoreTable,
    options: GroupingOptions,
    subgroups: Sequence[str] = (),
    model: ScoringModel | None = None,
) -> CalibrationDataset:
    """Return a test table's dataset. Under a certificate by image, rates stay among images."""
    column = resolve_test_group_column(certificate, table.source, options)
    dataset = build_certificate_dataset(certificate, table, column, subgroups, model)
    if certificate.unit != "image" or column is None:
        return dataset
    max_group_size = _resolve_max_group_size(dataset.sample, options.max_group_size)
    return replace(dataset, sample=replace(dataset.sample, max_group_size=max_group_size))


def build_certificate_dataset(
    certificate: Certificate,
    table: ScoreTable,
    group_column: str | None,
    subgroups: Sequence[str] = (),
    model: ScoringModel | None = None,
    site_column: str | None = None,
) -> CalibrationDataset:
    """Return the dataset with the certificate's kind and subgroups, grouped by `group_column`."""
    check_same_model(certificate, table.model)
    table = table.with_ood_check(certificate.ood_check)
    subgroup_columns = [*certificate.data.subgroup_columns, *subgroups]
    return build_dataset(
        table,
        certificate.kind,
        group_column,
        "image",
        subgroup_columns,
        model,
        site_column=site_column,
    )


def check_same_model(certificate: Certificate, fingerprint: str | None) -> None:
    """Raise BadInput if the scores come from another model than the certificate's."""
    if fingerprint and certificate.model and fingerprint != certificate.model:
        raise BadInput(
            f"the certificate is for the model {certificate.model[:12]}, "
            f"and says nothing of the scores of {fingerprint[:12]}"
        )


def _resolve_max_group_size(sample: Sample, stated_size: int | None) -> float:
    """Return the stated limit, else the size that all groups share, else infinity.

    The largest observed size is not a valid limit: one larger unobserved group can
    reverse the ratio.
    """
    assert sample.groups is not None
    sizes = np.bincount(sample.groups)
    if stated_size and sizes.max() > stated_size:
        raise BadInput(
            f"a group has {sizes.max():,} images, but `max_group_size` is {stated_size:,}"
        )
    return stated_size or (int(sizes[0]) if sizes.min() == sizes.max() else math.inf)
