"""Selection of a slide's reader by the file's content."""

from pathlib import Path

from demur_core.errors import ImageError, ImageTooLargeError, UnsupportedImageError
from demur_core.extras import require_extra
from demur_scoring.images.decode import decode_image
from demur_scoring.images.files import read_image_bytes
from demur_scoring.images.pixel_format import MultipleFramesError
from demur_scoring.slides.readers.base import (
    MULTIPLE_SCANS_MESSAGE,
    InMemorySlideReader,
    SlideReader,
)

_TIFF_SIGNATURES = (b"II*\0", b"II+\0", b"MM\0*", b"MM\0+")


def open_slide(path: Path) -> SlideReader:
    """Open a slide's file, or the directory of one DICOM series. The caller closes it.

    Raises:
        MissingExtraError: The `slides` extra is not installed.
        BadInput: The slide is corrupt, unsupported or ambiguous.
    """
    require_extra("slides")
    from openslide import OpenSlide

    from demur_scoring.slides.readers.dicom_reader import open_dicom_slide
    from demur_scoring.slides.readers.openslide_reader import OpenSlideReader
    from demur_scoring.slides.readers.tiff_reader import open_tiff_slide

    vendor = "dicom" if path.is_dir() else OpenSlide.detect_format(path)
    if vendor == "dicom":
        return open_dicom_slide(path)
    if vendor not in (None, "aperio", "generic-tiff"):
        return OpenSlideReader(path)
    try:
        # OpenSlide does not detect an OME-TIFF whose first series is a label.
        return (open_tiff_slide(path) if _is_tiff(path) else None) or _open_plain_image(path)
    except MultipleFramesError:
        raise UnsupportedImageError(MULTIPLE_SCANS_MESSAGE) from None


def _is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.read(132)
    return header.startswith(_TIFF_SIGNATURES) and not header.endswith(b"DICM")


def _open_plain_image(path: Path) -> InMemorySlideReader:
    try:
        return InMemorySlideReader(decode_image(read_image_bytes(path)))
    except ImageTooLargeError:
        raise UnsupportedImageError(
            "the file is too large for a plain image, and is corrupt or not in a tiled format "
            "such as SVS, NDPI, tiled TIFF or DICOM WSI"
        ) from None
    except ImageError as error:
        # The hint after the semicolon applies to single images only.
        cause = str(error).partition(";")[0]
        raise type(error)(f"the file is not a readable slide: {cause}") from None
