"""A site sample on disk: its design, its scores, and the worklist that reviewers fill in."""

import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl
from pydantic import ValidationError

from demur_calibration.attempt_log import AttemptLog
from demur_calibration.certificate import Certificate
from demur_calibration.dataset import get_group_column
from demur_calibration.site_design import SiteDesign
from demur_calibration.site_sample import SiteSample
from demur_calibration.tables.column_parsers import parse_class_column
from demur_calibration.tables.column_text import format_values, normalize_column_name
from demur_calibration.tables.readers import read_table
from demur_calibration.tables.score_table import STANDARD_COLUMNS, read_score_table
from demur_calibration.tables.table import Table
from demur_calibration.tables.writers import write_table
from demur_core.base_model import FrozenModel
from demur_core.errors import BadInput, format_validation_error
from demur_core.ood_check import OodCheck
from demur_scoring.model.artifact import Model
from demur_service.pipelines.calibration import LabelledScores, calibrate_model_scores
from demur_service.schemas.site_samples import LabelProgress

RECORD_FILE = "sample.json"
SCORES_FILE = "scores.parquet"
WORKLIST_FILE = "worklist.csv"
LABELLED_SCORES_FILE = "labelled-scores.parquet"

_ITEM_COLUMN, _LABEL_COLUMN, _UNKNOWN_LABEL = "item", "label", "unknown"


class SiteRecord(FrozenModel):
    """The content of RECORD_FILE."""

    id: str
    """Part of each worklist item, so that the worklist of another sample is rejected."""
    design: SiteDesign
    labels: tuple[str, str] | None
    model_directory: Path | None
    ood_check: OodCheck | None


@dataclass(frozen=True)
class SiteDirectory:
    """A site sample, and the directory that holds it."""

    path: Path
    record: SiteRecord
    sample: SiteSample

    @classmethod
    def create(
        cls,
        path: Path,
        sample: SiteSample,
        labels: tuple[str, str] | None,
        model: Model | None,
        id_column: str | None,
    ) -> Self:
        """Write `sample` and an empty worklist to `path`, which `check_unused` has accepted.

        Args:
            labels: The class names that reviewers write. Default: 0 and 1.
            model: The model of the scores, if known.
            id_column: Identifies an image to reviewers. Default: `path`, or else `id`.

        Raises:
            BadInput: There is no such column, or it holds scores.
        """
        record = SiteRecord(
            id=secrets.token_hex(3),
            design=sample.design,
            labels=labels,
            model_directory=model.directory.absolute() if model else None,
            ood_check=sample.table.ood_check,
        )
        directory = cls(path, record, sample)
        write_table(directory._build_worklist(id_column), path / WORKLIST_FILE)
        write_table(sample.table.source.frame, path / SCORES_FILE)
        (path / RECORD_FILE).write_text(record.model_dump_json(indent=2), encoding="utf-8")
        return directory

    @staticmethod
    def check_unused(path: Path) -> None:
        """Raise BadInput if `path` has files: a worklist there may hold labels."""
        if path.is_dir() and any(path.iterdir()):
            raise BadInput(f"{path} is not empty and is not overwritten: choose another directory")

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the directory `path`. Raises BadInput if it holds no site sample."""
        if not (path / RECORD_FILE).is_file():
            raise BadInput(
                f"{path} is not a directory that `demur site sample` wrote. "
                "For a sample in a service, give --url"
            )
        try:
            record = SiteRecord.model_validate_json((path / RECORD_FILE).read_bytes())
        except ValidationError as error:
            cause = format_validation_error(error, max_count=1)
            raise BadInput(f"{path / RECORD_FILE} is not valid: {cause}") from error
        table = read_score_table(path / SCORES_FILE).with_ood_check(record.ood_check)
        return cls(path, record, SiteSample(record.design, table))

    def get_label_progress(self, worklist_path: Path | None = None) -> LabelProgress:
        """Count the labels in the worklist. Raises BadInput if it is invalid."""
        text = _get_label_text(self._read_worklist(worklist_path))
        is_complete = self.record.design.label_scope == "confirmed_positives"
        labelled_count = int((text != "").sum())
        return LabelProgress(
            required=labelled_count if is_complete else len(text),
            labelled=labelled_count,
            unknown=int((text == _UNKNOWN_LABEL).sum()),
        )

    def calibrate(self, attempt_log: AttemptLog, worklist_path: Path | None = None) -> Certificate:
        """Certify the design's targets on the filled worklist, and write LABELLED_SCORES_FILE.

        Raises:
            BadInput: The worklist is invalid or lacks a label. No δ is spent.
            NotCertifiable: The labels do not support the targets.
        """
        record = self.record
        table = self.sample.add_labels(self._parse_labels(self._read_worklist(worklist_path)))
        model = Model.load(record.model_directory) if record.model_directory else None
        certificate = calibrate_model_scores(
            LabelledScores(table, model), record.design.options, attempt_log, record.labels
        )
        table.write(self.path / LABELLED_SCORES_FILE)
        return certificate

    def _list_items(self) -> list[str]:
        # The letters keep a spreadsheet from reading an item as a number or a date.
        item_count = int(self.sample.needs_label.sum())
        return [f"item-{self.record.id}-{number}" for number in range(1, item_count + 1)]

    def _build_worklist(self, id_column: str | None) -> pl.DataFrame:
        """Return the rows to label, in the random order of the draw and without any score."""
        source, options = self.sample.table.source, self.record.design.options
        id_column = normalize_column_name(id_column or ("path" if "path" in source else "id"))
        if id_column not in source or id_column in (*STANDARD_COLUMNS, _ITEM_COLUMN, _LABEL_COLUMN):
            raise BadInput(
                "give --id-column with the column by which reviewers find an image, among "
                f"{format_values(self.sample.table.columns)}"
            )
        group_column = get_group_column(source, options.group_by, options.unit)
        names = filter(None, (group_column, id_column))
        columns = {name: source.get_text(name).filter(self.sample.needs_label) for name in names}
        worklist = pl.DataFrame({_ITEM_COLUMN: self._list_items()} | columns)
        return worklist.with_columns(pl.lit(None, pl.String).alias(_LABEL_COLUMN))

    def _read_worklist(self, path: Path | None) -> Table:
        """Read a worklist, and check that it has each item once."""
        worklist = read_table(path or self.path / WORKLIST_FILE, (_ITEM_COLUMN, _LABEL_COLUMN))
        items, expected_items = worklist.get_text(_ITEM_COLUMN), self._list_items()
        worklist.raise_for_invalid_rows(
            _ITEM_COLUMN,
            ~items.is_in(expected_items) | ~items.is_first_distinct(),
            "That item is repeated, or is not of this sample.",
        )
        if missing_items := sorted(set(expected_items) - set(items)):
            raise BadInput(
                f"the worklist lacks {format_values(missing_items, 3)}. Leaving rows out would "
                "bias the sample: restore them"
            )
        return worklist

    def _parse_labels(self, worklist: Table) -> list[int | None]:
        """Return the class index of each item, in the sample's order; None for `unknown`."""
        text = _get_label_text(worklist)
        is_unknown, is_empty = (text == _UNKNOWN_LABEL).to_numpy(), (text == "").to_numpy()
        is_confirmation = self.record.design.label_scope == "confirmed_positives"
        if not is_confirmation:
            hint = f"Skipping it would bias the sample: write its label, or {_UNKNOWN_LABEL}."
            worklist.raise_for_invalid_rows(_LABEL_COLUMN, is_empty, hint)
        known_labels = worklist.get_text(_LABEL_COLUMN).set(pl.Series(is_unknown), "")
        known = Table(pl.DataFrame({_LABEL_COLUMN: known_labels}), worklist.line_numbers)
        classes = parse_class_column(
            known, _LABEL_COLUMN, self.record.labels, is_unknown | is_empty
        )
        values = np.where(is_unknown & (not is_confirmation), -1, classes).tolist()
        value_by_item = dict(zip(worklist.get_text(_ITEM_COLUMN), values, strict=True))
        return [
            None if value < 0 else value
            for value in map(value_by_item.__getitem__, self._list_items())
        ]


def _get_label_text(worklist: Table) -> pl.Series:
    return worklist.get_text(_LABEL_COLUMN).str.to_lowercase()
