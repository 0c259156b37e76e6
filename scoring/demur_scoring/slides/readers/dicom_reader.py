"""DICOM whole-slide images, through the frame decoder of single DICOM tiles.

OpenSlide trusts the photometric tag over the stream, and interpolates reduced levels whose size
was rounded, so its pixels would differ from those of the same slide as TIFF.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from pydicom import Dataset, dcmread

import demur_scoring.images.formats.dicom  # noqa: F401 (silences pydicom, whose warnings quote patient data)
from demur_core.errors import BadInput, CorruptImageError, UnsupportedImageError
from demur_scoring.images.formats.dicom_codecs import decode_frame
from demur_scoring.images.formats.dicom_lut import COLOUR_INTERPRETATIONS, apply_display_transform
from demur_scoring.images.formats.dicom_metadata import (
    get_dicom_spacing,
    get_icc_profile,
    get_pixel_aspect_ratio,
)
from demur_scoring.images.formats.tiff_metadata import is_reduced_size
from demur_scoring.images.image import Pixels
from demur_scoring.slides.readers.base import MULTIPLE_SCANS_MESSAGE, PyramidLevel
from demur_scoring.slides.readers.dicom_frames import DicomFrameReader, is_slide_instance
from demur_scoring.slides.readers.openslide_reader import read_bounds
from demur_scoring.slides.readers.tiled_reader import (
    StoredLevel,
    TiledSlideReader,
    check_tile_size,
    get_downsample,
    translate_parse_errors,
)

_MAX_STORED_TILES = 50_000_000


def open_dicom_slide(path: Path) -> TiledSlideReader:
    """Open the series of a DICOM file, or the only series in a directory.

    Raises:
        BadInput: There is not exactly one scan in colour.
        CorruptImageError: A file is truncated or corrupt.
    """
    with translate_parse_errors("the slide is truncated or corrupt"), ExitStack() as stack:
        paths = _list_level_files(path)
        readers_by_size: dict[tuple[int, int], list[DicomFrameReader]] = defaultdict(list)
        for level_path in paths:
            reader = DicomFrameReader(stack.enter_context(level_path.open("rb")))
            readers_by_size[_get_matrix_size(reader.dataset)].append(reader)
        groups = [readers_by_size[size] for size in sorted(readers_by_size, reverse=True)]
        base = groups[0][0].dataset
        levels = [
            _create_level(readers, geometry)
            for readers in groups
            if (geometry := _get_level_geometry(readers[0].dataset, base))
        ]
        bounds = None if levels[0].is_stored.all() else read_bounds(paths[0])
        spacing_um_px, icc_profile = get_dicom_spacing(base), get_icc_profile(base)
        return TiledSlideReader(levels, bounds, spacing_um_px, icc_profile, stack.pop_all().close)


def _list_level_files(path: Path) -> list[Path]:
    """The series' VOLUME instances, without labels, overviews and duplicate files."""
    directory = path if path.is_dir() else path.parent
    keywords = ["SeriesInstanceUID", "SOPInstanceUID", "ImageType"]
    headers = {
        file: dcmread(file, stop_before_pixels=True, specific_tags=keywords)
        for file in sorted(directory.iterdir())
        if file.is_file() and is_slide_instance(file)
    }
    selected = headers.values() if path.is_dir() else [headers[path]]
    series_uids = {header.get("SeriesInstanceUID") for header in selected}
    if len(series_uids) != 1:
        raise BadInput(
            f"the directory holds {len(series_uids)} DICOM slides; name a file of one slide"
        )
    files_by_instance = {
        header.get("SOPInstanceUID", file): file
        for file, header in headers.items()
        if header.get("SeriesInstanceUID") in series_uids and "VOLUME" in header.ImageType
    }
    if not files_by_instance:
        raise UnsupportedImageError("the DICOM series has no instance of the ImageType VOLUME")
    return list(files_by_instance.values())


def _get_matrix_size(dataset: Dataset) -> tuple[int, int]:
    return dataset.TotalPixelMatrixColumns, dataset.TotalPixelMatrixRows


def _get_level_geometry(dataset: Dataset, base: Dataset) -> PyramidLevel | None:
    """None for a resampled instance whose position in the pyramid is unknown: it is ignored."""
    size_px, base_size_px = _get_matrix_size(dataset), _get_matrix_size(base)
    if dataset is base or is_reduced_size(size_px, base_size_px):
        return PyramidLevel(*size_px, get_downsample(size_px[0], base_size_px[0]))
    # Some scanners pad each level to whole frames, so only the spacing gives its scale.
    ratio = round((get_dicom_spacing(dataset) or 0) / (get_dicom_spacing(base) or math.inf), 2)
    frame_size_px = dataset.Columns, dataset.Rows
    if ratio > 1 and (np.abs(np.divide(base_size_px, ratio) - size_px) < frame_size_px).all():
        width_px, height_px = np.minimum(size_px, np.ceil(np.divide(base_size_px, ratio)))
        return PyramidLevel(int(width_px), int(height_px), ratio)
    if "RESAMPLED" in dataset.ImageType:
        return None
    raise UnsupportedImageError(MULTIPLE_SCANS_MESSAGE)


def _create_level(readers: list[DicomFrameReader], geometry: PyramidLevel) -> StoredLevel:
    """`readers` are the files of one level: several if it is a concatenation."""
    dataset = readers[0].dataset
    _check_instance(dataset)
    width_px, height_px = _get_matrix_size(dataset)
    grid_shape = math.ceil(height_px / dataset.Rows), math.ceil(width_px / dataset.Columns)
    if math.prod(grid_shape) > _MAX_STORED_TILES:
        raise UnsupportedImageError(f"a level of the slide has over {_MAX_STORED_TILES:,} frames")
    reader_indices = np.full(grid_shape, -1, np.int16)
    frame_indices = np.zeros(grid_shape, np.int32)
    for reader_index, reader in enumerate(readers):
        for frame_index, cell in enumerate(_iter_frame_cells(reader, grid_shape[1])):
            if cell[0] >= grid_shape[0] or reader_indices[cell] >= 0:
                raise UnsupportedImageError(MULTIPLE_SCANS_MESSAGE)
            reader_indices[cell], frame_indices[cell] = reader_index, frame_index
    is_stored = reader_indices >= 0
    if not _is_sparse(dataset) and not is_stored.all():
        raise CorruptImageError("the slide is truncated: some of its frames are missing")

    def decode_tile(row: int, column: int) -> Pixels:
        reader = readers[reader_indices[row, column]]
        frame = reader.read_frame(int(frame_indices[row, column]))
        return apply_display_transform(decode_frame(frame, reader.dataset), reader.dataset)

    return StoredLevel(
        geometry.width_px,
        geometry.height_px,
        geometry.downsample,
        dataset.Columns,
        dataset.Rows,
        is_stored,
        decode_tile,
    )


def _check_instance(dataset: Dataset) -> None:
    check_tile_size(dataset.Columns, dataset.Rows)
    keywords = "TotalPixelMatrixFocalPlanes", "NumberOfOpticalPaths"
    if any((dataset.get(keyword) or 1) > 1 for keyword in keywords):
        raise UnsupportedImageError(MULTIPLE_SCANS_MESSAGE)
    if dataset.PhotometricInterpretation not in COLOUR_INTERPRETATIONS:
        raise UnsupportedImageError("the DICOM slide's PhotometricInterpretation is not RGB or YBR")
    if get_pixel_aspect_ratio(dataset) != 1:
        raise UnsupportedImageError(
            "the DICOM slide's pixels are not square, by its PixelAspectRatio"
        )


def _is_sparse(dataset: Dataset) -> bool:
    if dataset.get("DimensionOrganizationType") == "TILED_FULL":
        return False
    groups = dataset.get("PerFrameFunctionalGroupsSequence")
    return bool(groups) and "PlanePositionSlideSequence" in groups[0]


def _iter_frame_cells(reader: DicomFrameReader, column_count: int) -> Iterator[tuple[int, int]]:
    """Yield the row and column of each frame in the level's grid."""
    dataset = reader.dataset
    is_sparse = _is_sparse(dataset)
    first_index = dataset.get("ConcatenationFrameOffsetNumber") or 0
    for index in range(reader.frame_count):
        if not is_sparse:
            yield divmod(first_index + index, column_count)
            continue
        (position,) = dataset.PerFrameFunctionalGroupsSequence[index].PlanePositionSlideSequence
        row, y_offset = divmod(position.RowPositionInTotalImagePixelMatrix - 1, dataset.Rows)
        column, x_offset = divmod(
            position.ColumnPositionInTotalImagePixelMatrix - 1, dataset.Columns
        )
        if x_offset or y_offset or min(row, column) < 0:
            raise UnsupportedImageError("the DICOM slide's frames do not lie on a regular grid")
        yield row, column
