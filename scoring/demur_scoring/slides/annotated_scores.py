"""A score table from annotated slides, from which this tiler's tiles can be certified."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from demur_core.errors import BadInput
from demur_core.extras import require_extra
from demur_scoring.scorer import Scorer
from demur_scoring.slides.readers.factory import open_slide
from demur_scoring.slides.tile_scoring import score_tiles
from demur_scoring.slides.tiling import TILER, ProgressCallback, build_tile_grid, ignore_progress
from demur_scoring.slides.tissue_detection import detect_tissue


@dataclass(frozen=True, eq=False)
class AnnotatedScores:
    """The score table of annotated slides.

    `table` has a `tiler` column only if `excluded_count` is 0: a subset has selection bias.
    """

    table: pl.DataFrame
    labels: tuple[str, str]
    excluded_count: int
    """The number of tissue tiles that lie in no annotation and have no label."""

    @property
    def summary(self) -> dict[str, Any]:
        """The object that `demur slide --annotations --json` prints."""
        positive_count = int(self.table["y_true"].sum())
        counts = self.table.height - positive_count, positive_count
        exclusion_note = (
            f"{self.excluded_count:,} tiles with tissue lie in no annotation and were excluded, so "
            "a certificate from this table gives no bounds on slides. "
            "Label them with --unannotated."
        )
        return {
            "tiles": dict(zip(self.labels, counts, strict=True)),
            "left_out": self.excluded_count,
            "tiler": None if self.excluded_count else TILER,
            "notes": [exclusion_note] if self.excluded_count else [],
        }


def pair_annotations(
    slide_paths: Sequence[Path], annotation_paths: Sequence[Path]
) -> dict[Path, Path]:
    """Return the GeoJSON path of each slide.

    Args:
        slide_paths: The slides.
        annotation_paths: A file for each slide, in order, or one directory that contains
            NAME.geojson for the slide NAME.

    Raises:
        BadInput: The counts differ, or a slide or an annotation file is repeated.
    """
    if len(annotation_paths) == 1 and annotation_paths[0].is_dir():
        annotation_paths = [annotation_paths[0] / f"{path.stem}.geojson" for path in slide_paths]
    if len(annotation_paths) != len(slide_paths):
        raise BadInput("give --annotations once for each slide, or once with a directory")
    for paths, description in ((slide_paths, "slide"), (annotation_paths, "annotation file")):
        if len({path.resolve() for path in paths}) < len(paths):
            raise BadInput(f"the same {description} would be used twice")
    return dict(zip(slide_paths, annotation_paths, strict=True))


def score_annotated_slides(
    annotation_paths: Mapping[Path, Path],
    scorer: Scorer,
    label_by_class: Mapping[str, str] | None = None,
    unannotated_label: str | None = None,
    spacing_um_px: float | None = None,
    on_progress: ProgressCallback = ignore_progress,
) -> AnnotatedScores:
    """Score and label the tissue tiles of annotated slides.

    Args:
        annotation_paths: The GeoJSON path of each slide path.
        scorer: A scorer with a thread per CPU.
        label_by_class: The model's label for each annotation class that has another name.
        unannotated_label: The label of tissue outside all annotations. None excludes that tissue.
        spacing_um_px: Overrides the slides' pixel spacing.
        on_progress: Called for each stage of each slide.

    Raises:
        BadInput: A label, slide or annotation file is unusable, or no tile is labelled.
    """
    require_extra("slides")
    from demur_scoring.slides.annotations import label_tiles, read_regions

    model = scorer.model
    class_index_by_name = {label.casefold(): index for index, label in enumerate(model.labels)} | {
        name.casefold(): _get_class_index(label, model.labels)
        for name, label in (label_by_class or {}).items()
    }
    unannotated_index = None
    if unannotated_label is not None:
        unannotated_index = _get_class_index(unannotated_label, model.labels)

    # Every input is validated before the first slide is scored, which may take minutes.
    labelled_grids = []
    for index, (path, annotation_path) in enumerate(annotation_paths.items(), start=1):
        with _add_slide_index_to_error(index), closing(open_slide(path)) as slide:
            grid = build_tile_grid(slide, model.preprocessing, spacing_um_px)
            regions = read_regions(annotation_path, class_index_by_name)
            y_true = label_tiles(regions, grid, slide.levels[0])
        if unannotated_index is not None:
            y_true[y_true.mask] = unannotated_index
        labelled_grids.append((path, grid, y_true))

    frames, excluded_count = [], 0
    for index, (path, grid, y_true) in enumerate(labelled_grids, start=1):
        with _add_slide_index_to_error(index), closing(open_slide(path)) as slide:
            tissue_mask = detect_tissue(slide, grid, on_progress).mask
            mask = tissue_mask & ~np.ma.getmaskarray(y_true)
            scores = score_tiles(slide, grid, mask, scorer, on_progress, compute_hashes=True)
        excluded_count += int(tissue_mask.sum() - mask.sum())
        frames.append(
            scores.select(
                pl.Series("y_true", np.asarray(y_true[mask])),
                *("y_pred", pl.col("confidence").fill_nan(None), "reason", "image_hash", "x", "y"),
                *(["ood_distance"] if scorer.ood_check else []),
            ).with_columns(slide=pl.lit(str(path)))
        )
    table = pl.concat(frames).with_columns(model=pl.lit(model.fingerprint), kind=pl.lit(model.kind))
    if table.is_empty():
        raise BadInput("no tile with tissue lies within an annotation")
    if scorer.ood_check:
        table = table.with_columns(ood_check=pl.lit(scorer.ood_check.id))
    if not excluded_count:
        table = table.with_columns(tiler=pl.lit(TILER))
    return AnnotatedScores(table, model.labels, excluded_count)


def _get_class_index(label: str, model_labels: tuple[str, str]) -> int:
    for index, model_label in enumerate(model_labels):
        if model_label.casefold() == label.casefold():
            return index
    raise BadInput(f"{label!r} is not a label of the model: {', '.join(model_labels)}")


@contextmanager
def _add_slide_index_to_error(index: int) -> Iterator[None]:
    """A slide is identified by its position, since its file name may identify a patient."""
    try:
        yield
    except BadInput as error:
        raise type(error)(f"slide {index}: {error}") from None
