"""The images of a run: files, directories, encoded bytes, PIL images and arrays."""

import hashlib
import io
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from demur_calibration.tables.image_manifest import iter_image_paths
from demur_core.errors import BadInput

ImageSource = str | os.PathLike[str] | bytes | Image.Image | np.ndarray[Any, Any]
ImageSources = ImageSource | Iterable[ImageSource]

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")
_BATCH_DIMENSION_COUNT = 4


@dataclass(frozen=True, slots=True)
class ImageInput:
    """One image. `source` is the path of a file, or an image in memory."""

    source: str | bytes | Image.Image | np.ndarray[Any, Any]

    @property
    def path(self) -> str | None:
        """The path as text that can be printed and stored; None for an image in memory."""
        if not isinstance(self.source, str):
            return None
        return os.fsencode(self.source).decode(errors="replace")

    def to_file(self) -> Path | bytes:
        """Return the path or the content of a file, so that every image has the same decoder.

        Raises:
            BadInput: The mode of a PIL image, or the shape or type of an array, is not supported.
        """
        if isinstance(self.source, str):
            return Path(self.source)
        if isinstance(self.source, bytes):
            return self.source
        if isinstance(self.source, np.ndarray):
            return _encode_png(_convert_array(self.source))
        return _encode_png(self.source)


def compute_file_key(file: Path | bytes) -> bytes:
    """Return a digest that changes whenever the file does. A path's content is not read."""
    if isinstance(file, Path):
        status = file.stat()
        # Unlike the modification time, the change time cannot be preserved by a copy.
        version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        file = repr((os.fspath(file), version)).encode()
    return hashlib.sha256(file).digest()[:16]


def list_inputs(images: ImageSources) -> Iterable[ImageInput]:
    """Expand `images` in order; a directory gives the files below it, sorted by path.

    Returns:
        A list, or an iterator if `images` is one: its pixels are then not all in memory at once.

    Raises:
        BadInput: A file does not exist, a directory has no image, or an item is not an image.
    """
    inputs = _iter_inputs(images)
    return inputs if isinstance(images, Iterator) else list(inputs)


def _iter_inputs(images: Any) -> Iterator[ImageInput]:
    if isinstance(images, str | os.PathLike):
        yield from map(ImageInput, _iter_file_paths(Path(images)))
    elif isinstance(images, bytes | bytearray | memoryview):
        yield ImageInput(bytes(images))
    elif isinstance(images, Image.Image):
        yield ImageInput(images)
    elif hasattr(images, "__array__") and (array := np.asarray(images)).dtype.kind in "biuf":
        yield from map(ImageInput, array if array.ndim == _BATCH_DIMENSION_COUNT else [array])
    elif isinstance(images, io.IOBase):
        raise BadInput("images must not hold an open file: give its path, or its bytes")
    elif isinstance(images, Iterable):
        for item in images:
            yield from _iter_inputs(item)
    else:
        raise BadInput(
            "images must hold paths, bytes, PIL images or arrays, "
            f"but holds a value of type {type(images).__name__}"
        )


def _iter_file_paths(path: Path) -> Iterator[str]:
    paths = [os.fspath(path)]
    if path.is_dir():
        prefix = "" if path == Path() else f"{os.fspath(path).rstrip('/')}/"
        paths = sorted(prefix + name for name in iter_image_paths(os.fspath(path)))
        if not paths:
            raise BadInput(f"No image was found in {path}.")
    for file_path in paths:
        if not Path(file_path).is_file():
            raise BadInput(f"{file_path!r} does not exist, or is not a regular file.")
        yield file_path


def _convert_array(array: np.ndarray[Any, Any]) -> Image.Image:
    pixels = array[..., 0] if array.shape[2:] == (1,) else array
    is_greyscale = pixels.ndim == 2 and pixels.dtype in (np.uint8, np.uint16)
    is_colour = pixels.shape[2:] in ((3,), (4,)) and pixels.dtype == np.uint8
    if not (is_greyscale or is_colour):
        raise BadInput(
            "an image array must be uint8 of shape (height, width, 3 or 4) in RGB order, or uint8 "
            f"or uint16 of shape (height, width), not {array.dtype} of shape {array.shape}. "
            "Give the pixels before normalisation: the model applies its own"
        )
    return Image.fromarray(np.ascontiguousarray(pixels))


def _encode_png(image: Image.Image) -> bytes:
    if not image.width * image.height:
        raise BadInput(f"an image has no pixels: its size is {image.width} × {image.height}")
    image = ImageOps.exif_transpose(image)
    if image.mode in ("CMYK", "YCbCr"):
        image = image.convert("RGB")
        image.info.pop("icc_profile", None)
    if image.mode not in _PNG_MODES:
        raise BadInput(
            f"a PIL image of mode {image.mode} has no defined range: give its file, or convert it"
        )
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=0)
    return file.getvalue()


def check_output_path(
    output_path: Path | None, inputs: Iterable[ImageInput]
) -> Iterable[ImageInput]:
    """Return `inputs`, checked at once if they are a list and otherwise as they are consumed.

    Raises:
        BadInput: `output_path` is a directory, or one of `inputs`.
    """
    if output_path is None or not output_path.exists():
        return inputs
    if output_path.is_dir():
        raise BadInput(f"the output {output_path} is a directory: name the table to write")

    def check_input(image: ImageInput) -> ImageInput:
        if isinstance(image.source, str) and output_path.samefile(image.source):
            raise BadInput(f"the output {output_path} must not be one of the inputs")
        return image

    checked_inputs = map(check_input, inputs)
    return list(checked_inputs) if isinstance(inputs, list) else checked_inputs
