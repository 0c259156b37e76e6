from contextlib import closing
from functools import partial

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import Dataset, uid
from pydicom.pixels.encoders import RLELosslessEncoder

from demur_core.errors import CorruptImageError, UnsupportedImageError
from demur_scoring.slides.readers.factory import open_slide
from demur_scoring.slides.readers.openslide_reader import OpenSlideReader
from tests.support.images import (
    compute_mean_absolute_error,
    encode_with_pillow,
    make_dicom_dataset,
    make_stained_pixels,
)
from tests.support.slides import compress_frames, read_level, write_dicom_slide, write_tiff_slide

# Neither side is a multiple of 4, so the reduced level's size is rounded.
PIXELS = make_stained_pixels(0, 203, 301)
encode_jpeg = partial(encode_with_pillow, file_format="JPEG", quality=95)
encode_jpeg_2000 = partial(encode_with_pillow, file_format="JPEG2000", no_jp2=True)


def widen_to_12_bits(dataset, frames):
    dataset.set_pixel_data(frames.astype(np.uint16) << 4, "RGB", 12)


def store_planes_separately(dataset, frames):
    dataset.PlanarConfiguration = 1
    dataset.PixelData = np.moveaxis(frames, -1, 1).tobytes()


def make_sparse(is_kept):
    """An `edit_dataset` that keeps the frames at some rows and columns, in reverse order."""

    def edit_dataset(dataset, frames):
        column_count = -(-dataset.TotalPixelMatrixColumns // 48)
        indices = [i for i in range(len(frames))[::-1] if is_kept(*divmod(i, column_count))]
        dataset.set_pixel_data(frames[indices], "RGB", 8)
        dataset.DimensionOrganizationType = "TILED_SPARSE"
        dataset.PerFrameFunctionalGroupsSequence = [Dataset() for _ in indices]
        for index, group in zip(indices, dataset.PerFrameFunctionalGroupsSequence, strict=True):
            group.PlanePositionSlideSequence = [position := Dataset()]
            position.RowPositionInTotalImagePixelMatrix = index // column_count * 48 + 1
            position.ColumnPositionInTotalImagePixelMatrix = index % column_count * 48 + 1

    return edit_dataset


@pytest.mark.parametrize(
    "edit_dataset",
    [
        None,
        widen_to_12_bits,
        store_planes_separately,
        make_sparse(lambda row, column: True),
        compress_frames(uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        compress_frames(uid.JPEG2000Lossless, encode_jpeg_2000, fragments_per_frame=2),
        compress_frames(uid.JPEG2000Lossless, partial(encode_jpeg_2000, mct=1), "YBR_RCT"),
        compress_frames(
            uid.RLELossless, lambda frame: RLELosslessEncoder.encode(make_dicom_dataset(frame))
        ),
    ],
    ids=["native", "12-bit", "planar", "sparse", "jpeg-ls", "fragments", "jpeg-2000", "rle"],
)
def test_dicom_gives_the_same_pixels_as_tiff_at_every_level(tmp_path, edit_dataset):
    dicom_path = write_dicom_slide(tmp_path / "dicom", PIXELS, edit_dataset=edit_dataset)
    tiff_path = write_tiff_slide(tmp_path / "tiff", PIXELS)
    with closing(open_slide(dicom_path)) as dicom, closing(open_slide(tiff_path)) as tiff:
        assert (dicom.levels, dicom.spacing_um_px) == (tiff.levels, tiff.spacing_um_px)
        np.testing.assert_array_equal(read_level(dicom), PIXELS)
        np.testing.assert_array_equal(
            dicom.read_region(1, 33, 17, 43, 34), tiff.read_region(1, 33, 17, 43, 34)
        )


@pytest.mark.parametrize(
    "edit_dataset",
    [
        compress_frames(uid.JPEGBaseline8Bit, encode_jpeg, "YBR_FULL_422"),
        compress_frames(uid.JPEGBaseline8Bit, partial(encode_jpeg, keep_rgb=True)),
        compress_frames(
            uid.JPEG2000, partial(encode_jpeg_2000, mct=1, irreversible=True), "YBR_ICT"
        ),
        make_sparse(lambda row, column: row > 0 and column > 1 and row != column),
    ],
    ids=["jpeg-ycbcr", "jpeg-rgb", "jpeg-2000", "sparse"],
)
def test_full_resolution_pixels_and_bounds_equal_openslide(tmp_path, edit_dataset):
    (path,) = write_dicom_slide(tmp_path, PIXELS, 0.5, (1,), edit_dataset).iterdir()
    with closing(open_slide(path)) as slide, closing(OpenSlideReader(path)) as reference:
        np.testing.assert_array_equal(read_level(slide), read_level(reference))


def test_ycbcr_frames_tagged_rgb_have_the_streams_colours(tmp_path):
    edit_dataset = compress_frames(uid.JPEGBaseline8Bit, encode_jpeg, "RGB")
    with closing(open_slide(write_dicom_slide(tmp_path, PIXELS, 0.5, (1,), edit_dataset))) as slide:
        assert compute_mean_absolute_error(read_level(slide), PIXELS) < 6


def test_frames_with_ambiguous_colours_are_rejected(tmp_path):
    edit_dataset = compress_frames(uid.JPEG2000, encode_jpeg_2000, "YBR_ICT")
    write_dicom_slide(tmp_path, PIXELS, 0.5, (1,), edit_dataset)
    with (
        closing(open_slide(tmp_path)) as slide,
        pytest.raises(UnsupportedImageError, match="ambiguous"),
    ):
        read_level(slide)


def test_concatenation_is_one_level_and_must_be_complete(tmp_path):
    (path,) = write_dicom_slide(tmp_path, PIXELS, downsamples=(1,)).iterdir()
    dataset = pydicom.dcmread(path)
    frames = dataset.pixel_array
    path.unlink()
    for start in (0, 20):
        dataset.set_pixel_data(frames[start : start + 20], "RGB", 8)
        dataset.ConcatenationFrameOffsetNumber = start
        dataset.save_as(tmp_path / f"{start}.dcm")
    with closing(open_slide(tmp_path)) as slide:
        np.testing.assert_array_equal(read_level(slide), PIXELS)
    (tmp_path / "20.dcm").unlink()
    with pytest.raises(CorruptImageError, match="frames are missing"):
        open_slide(tmp_path)


def test_level_padded_to_whole_frames_takes_its_scale_from_its_spacing(tmp_path):
    def pad_level(dataset, frames):
        if "RESAMPLED" in dataset.ImageType:
            dataset.TotalPixelMatrixColumns = dataset.TotalPixelMatrixRows = 96

    with closing(open_slide(write_dicom_slide(tmp_path, PIXELS, edit_dataset=pad_level))) as slide:
        assert [(level.width_px, level.height_px, level.downsample) for level in slide.levels] == [
            (301, 203, 1),
            (76, 51, 4),
        ]


@pytest.mark.parametrize("is_declared", [True, False])
def test_several_focal_planes_are_rejected(tmp_path, is_declared):
    def add_focal_plane(dataset, frames):
        dataset.set_pixel_data(np.concatenate([frames, frames]), "RGB", 8)
        dataset.TotalPixelMatrixFocalPlanes = 2 if is_declared else 1

    with pytest.raises(UnsupportedImageError, match="several scans, planes"):
        open_slide(write_dicom_slide(tmp_path, PIXELS, edit_dataset=add_focal_plane))


@pytest.mark.parametrize("edit_dataset", [None, compress_frames(uid.JPEGBaseline8Bit, encode_jpeg)])
@pytest.mark.parametrize("missing_bytes", [100, 20_000])
def test_truncated_file_is_rejected(tmp_path, edit_dataset, missing_bytes):
    (path,) = write_dicom_slide(tmp_path, PIXELS, 0.5, (1,), edit_dataset).iterdir()
    path.write_bytes(path.read_bytes()[:-missing_bytes])
    with pytest.raises(CorruptImageError, match="truncated"):
        open_slide(path)


def test_one_file_selects_its_series_among_others(tmp_path):
    path = min(write_dicom_slide(tmp_path, PIXELS).iterdir(), key=lambda path: path.stat().st_size)
    write_dicom_slide(tmp_path, 255 - PIXELS)
    (tmp_path / "notes.txt").write_text("not DICOM")
    with closing(open_slide(path)) as slide:
        np.testing.assert_array_equal(read_level(slide), PIXELS)
