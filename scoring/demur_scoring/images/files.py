"""Reading image files from disk."""

from collections.abc import Sequence
from pathlib import Path

from demur_core.errors import BadInput, ImageError
from demur_scoring.images.decode import decode_image
from demur_scoring.images.image import DecodedImage, check_byte_count


def require_files(paths: Sequence[Path]) -> None:
    """Raise BadInput if one of `paths` is not a file. The message omits file names."""
    missing = [index for index, path in enumerate(paths, 1) if not Path(path).is_file()]
    if missing:
        raise BadInput(
            f"{len(missing):,} of the {len(paths):,} listed images do not exist, first "
            f"number {missing[0]}. Paths in a table are relative to that table"
        )


def read_image_bytes(path: Path) -> bytes:
    """Return the content of `path`. Raises ImageTooLargeError above MAX_IMAGE_BYTES, unread."""
    check_byte_count(Path(path).stat().st_size)
    return Path(path).read_bytes()


def try_decode_file(file: Path | bytes) -> DecodedImage | ImageError:
    """Return the decoded path or content, or the error that the service would respond with."""
    try:
        return decode_image(file if isinstance(file, bytes) else read_image_bytes(file))
    except ImageError as error:
        return type(error)(str(error))  # The original's traceback would keep the file in memory.
