"""An inference request of the Open Inference Protocol v2, with its binary tensor extension."""

import array
import base64
import io
import itertools
import math
import zlib
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError
from pydantic_core import from_json

from demur_core.errors import (
    BadInput,
    DemurError,
    LimitExceededError,
    MalformedRequestError,
    UnsupportedMediaTypeError,
)
from demur_service.limits import (
    MAX_BATCH_IMAGES,
    MAX_INFLATED_BYTES,
    MAX_TENSOR_JSON_BYTES,
    MAX_TEXT_CHARACTERS,
    MIB,
)
from demur_service.schemas.decisions import PredictionInput

HEADER_LENGTH = "Inference-Header-Content-Length"
LENGTH_BYTES = 4
"""Each element of a binary BYTES tensor follows its length, little-endian."""

_PIXEL_DTYPES: dict[str, np.dtype[Any]] = {"UINT8": np.dtype("u1"), "UINT16": np.dtype("<u2")}
_TEXT_INPUT_NAMES = ("reference", "group")
# Generic clients send every input that is listed, so `pixels`, which replaces `image`, is not.
INPUTS = [
    {"name": name, "datatype": "BYTES", "shape": [-1]} for name in ("image", *_TEXT_INPUT_NAMES)
]

_MAX_EXPANSION = 8
# A parsed object, array or string takes up to 25 times its bytes. Nested pixels are an array each.
_MAX_DELIMITER_COUNTS = {b"{": 2**14, b'"': 2**17, b"[": 3 * 2**19}
_Text = Annotated[str, Field(max_length=MAX_TEXT_CHARACTERS)]


class _StrictModel(BaseModel):
    """Rejects an unknown field, since a misspelt one would silently take its default."""

    model_config = ConfigDict(extra="forbid")


class _InputParameters(_StrictModel):
    content_type: Any = None  # MLServer's; unused.
    binary_data_size: NonNegativeInt | None = None


class _Input(_StrictModel):
    name: str
    datatype: str
    shape: list[PositiveInt] = Field(max_length=4, fail_fast=True)
    parameters: _InputParameters | None = None
    data: Any = None


class _OutputParameters(_StrictModel):
    content_type: Any = None  # MLServer's; unused.
    binary_data: bool | None = None


class Output(_StrictModel):
    """A requested output tensor."""

    name: str
    parameters: _OutputParameters | None = None


class Parameters(_StrictModel):
    """The request-level parameters."""

    policy: _Text | None = None
    reference: _Text | None = None
    group: _Text | None = None
    binary_data_output: bool = False
    # Triton's and MLServer's clients send these; they are unused.
    priority: Any = None
    timeout: Any = None
    content_type: Any = None
    headers: Any = None


class _Header(_StrictModel):
    model_name: Any = None  # KServe's client repeats the URL's.
    id: _Text | None = None
    parameters: Parameters | None = None
    inputs: list[_Input] = Field(
        min_length=1, max_length=1 + len(_TEXT_INPUT_NAMES), fail_fast=True
    )
    outputs: Annotated[list[Output], Field(max_length=32, fail_fast=True)] | None = None


@dataclass(frozen=True, repr=False)
class InferenceRequest:
    """A parsed request."""

    id: str | None
    inputs: list[PredictionInput]
    parameters: Parameters
    outputs: list[Output]
    """The requested outputs. Empty means all."""


def make_request_error(
    detail: str, error_type: type[BadInput] = MalformedRequestError
) -> DemurError:
    """Return an `error_type` with the code `bad_inference_request`."""
    return error_type(detail, code="bad_inference_request")


def is_slow_to_parse(body: bytes, header_length: str, content_encoding: str) -> bool:
    """Return whether `parse_request` may take over 1 ms. JSON is far slower than binary data."""
    has_short_header = 0 < len(header_length) <= 4
    return bool(content_encoding) or len(body) > (MIB if has_short_header else MIB // 32)


def parse_request(body: bytes, header_length: str, content_encoding: str) -> InferenceRequest:
    """Parse the body of an inference request.

    Args:
        body: JSON, optionally followed by binary tensors.
        header_length: The value of Inference-Header-Content-Length, or empty.
        content_encoding: The value of Content-Encoding, or empty.

    Raises:
        BadInput: The body is malformed, over a limit, or has an unknown field or encoding.
    """
    stream = io.BytesIO(_decompress_body(body, content_encoding))
    if header_length == "0":  # The extension's raw request: the body is one image file.
        return InferenceRequest(
            None, [PredictionInput(stream.read())], Parameters(binary_data_output=True), []
        )
    header = _parse_header(stream, header_length)
    parameters = header.parameters or Parameters()
    tensors = [(tensor, _read_binary_data(tensor, stream)) for tensor in header.inputs]
    if stream.read(1):
        raise make_request_error("The body is longer than its tensors' `binary_data_size`.")
    image_tensors = [pair for pair in tensors if pair[0].name not in _TEXT_INPUT_NAMES]
    if len(image_tensors) != 1:
        raise make_request_error("Send one tensor of images: `image` (BYTES) or `pixels` (UINT8).")
    images = _decode_images(*image_tensors[0])
    texts = {name: [getattr(parameters, name) or None] * len(images) for name in _TEXT_INPUT_NAMES}
    for tensor, binary in tensors:
        if tensor.name in texts:
            texts[tensor.name] = _decode_texts(tensor, binary, len(images))
    inputs = list(map(PredictionInput, images, texts["reference"], texts["group"], strict=True))
    return InferenceRequest(header.id, inputs, parameters, header.outputs or [])


def _decompress_body(body: bytes, encoding: str) -> bytes:
    if encoding.lower() in ("", "identity"):
        return body
    if encoding.lower() not in ("gzip", "deflate"):
        raise make_request_error(
            "The Content-Encoding must be gzip or deflate.", UnsupportedMediaTypeError
        )
    # Proportional to the compressed size, which is what the worker's memory budget counts.
    limit = min(max(4 * MIB, _MAX_EXPANSION * len(body)), MAX_INFLATED_BYTES)
    inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)  # Either of the two headers.
    try:
        inflated = inflater.decompress(body, limit + 1)
    except zlib.error:
        raise make_request_error("The compressed body is corrupt.") from None
    if len(inflated) > limit:
        raise make_request_error(
            f"The body expands past {limit // MIB} MiB; send it uncompressed.", LimitExceededError
        )
    if not inflater.eof:
        raise make_request_error("The compressed body is truncated.")
    return inflated


def _parse_header(stream: io.BytesIO, length: str) -> _Header:
    if length and not (length.isdecimal() and len(length) < 12):
        raise make_request_error(f"{HEADER_LENGTH} must be a number of bytes.")
    text = stream.read(min(int(length or MAX_TENSOR_JSON_BYTES + 1), MAX_TENSOR_JSON_BYTES + 1))
    if len(text) > MAX_TENSOR_JSON_BYTES:
        detail = (
            f"The JSON is over {MAX_TENSOR_JSON_BYTES // MIB} MiB; send tensors as binary data."
        )
        raise make_request_error(detail, LimitExceededError)
    if any(text.count(delimiter) > limit for delimiter, limit in _MAX_DELIMITER_COUNTS.items()):
        raise make_request_error(
            "The JSON has too many elements; send tensors as binary data.", LimitExceededError
        )
    try:
        # Not `model_validate_json`, which holds a second, larger tree of the whole document.
        return _Header.model_validate(from_json(text))
    except ValidationError as error:
        first_error = error.errors(include_input=False)[0]
        location = ".".join(map(str, first_error["loc"]))[:MAX_TEXT_CHARACTERS] or "body"
        error_type = BadInput if first_error["type"] == "extra_forbidden" else MalformedRequestError
        raise make_request_error(f"{location}: {first_error['msg']}.", error_type) from None
    except ValueError as error:
        raise make_request_error(f"The body is not JSON: {error}.") from None


def _read_binary_data(tensor: _Input, stream: io.BytesIO) -> bytes | None:
    size_bytes = tensor.parameters.binary_data_size if tensor.parameters else None
    if (size_bytes is None) == (tensor.data is None):
        raise make_request_error("Each input needs either `data` or `binary_data_size`.")
    if size_bytes is None:
        return None
    data = stream.read(min(size_bytes, 1 << 40))
    if len(data) < size_bytes:
        raise make_request_error("The body is shorter than its tensors' `binary_data_size`.")
    return data


def _decode_images(tensor: _Input, binary: bytes | None) -> list[bytes]:
    if tensor.datatype in _PIXEL_DTYPES:
        return _encode_pixels_as_files(tensor, binary)
    if tensor.datatype != "BYTES":
        raise make_request_error(
            "Images are BYTES (files), UINT8 or UINT16 (pixels): the service normalises them."
        )
    elements = _decode_bytes_elements(tensor, binary)
    if binary is not None:
        return elements
    try:
        return [base64.b64decode(b"".join(text.split()), validate=True) for text in elements]
    except ValueError:
        raise make_request_error("In JSON, each image file is a base64 string.") from None


def _decode_texts(tensor: _Input, binary: bytes | None, count: int) -> list[str | None]:
    elements = _decode_bytes_elements(tensor, binary) if tensor.datatype == "BYTES" else []
    texts = [element.decode(errors="backslashreplace") for element in elements]
    if len(texts) != count or max(map(len, texts)) > MAX_TEXT_CHARACTERS:
        raise make_request_error(
            f"`{tensor.name}` must be BYTES, with a text of at most {MAX_TEXT_CHARACTERS} "
            "characters for each image."
        )
    return [text or None for text in texts]


def _decode_bytes_elements(tensor: _Input, binary: bytes | None) -> list[bytes]:
    count = _check_image_count(math.prod(tensor.shape))
    if binary is None:
        texts = _flatten_data(tensor.data)
        if len(texts) == count and all(isinstance(text, str) for text in texts):
            return [text.encode() for text in texts]
    else:
        elements, end = [], 0
        for _ in range(count):
            start = end + LENGTH_BYTES
            end = start + int.from_bytes(binary[end:start], "little")
            elements.append(binary[start:end])
        if end == len(binary):
            return elements
    raise make_request_error("A BYTES tensor does not hold as many strings as its shape says.")


def _encode_pixels_as_files(tensor: _Input, binary: bytes | None) -> list[bytes]:
    """Return each image as a lossless file, so that it is processed like any other upload."""
    if len(tensor.shape) < 3 or tensor.shape[-1] not in (1, 3):
        raise make_request_error(
            "Pixels have the shape [images, height, width, 3] in RGB, or [..., 1] in grey."
        )
    _check_image_count(math.prod(tensor.shape[:-3]))
    datatype, dtype = tensor.datatype, _PIXEL_DTYPES[tensor.datatype]
    try:
        values = (
            bytes(array.array(dtype.char, _flatten_data(tensor.data))) if binary is None else binary
        )
    except TypeError, OverflowError:
        raise make_request_error(
            f"{datatype} data must be integers from 0 to {np.iinfo(dtype).max}."
        ) from None
    if len(values) != math.prod(tensor.shape) * dtype.itemsize:
        raise make_request_error(
            f"The {datatype} tensor does not hold as many values as its shape says."
        )
    return list(map(_encode_pixels, np.frombuffer(values, dtype).reshape(-1, *tensor.shape[-3:])))


def _flatten_data(data: Any) -> list[Any]:
    """Return the elements of `data`, which may be flat or nested by the tensor's shape."""
    elements = [data]
    while elements and all(isinstance(element, list) for element in elements):
        elements = list(itertools.chain.from_iterable(elements))
    return elements


def _encode_pixels(pixels: NDArray[Any]) -> bytes:
    """Uncompressed, and with no resolution that could be read as a pixel spacing."""
    file = io.BytesIO()
    samples = pixels[..., 0] if pixels.shape[2] == 1 else pixels
    if samples.dtype == np.uint8:
        Image.fromarray(samples).save(file, "BMP", dpi=(0, 0))
    else:
        tifffile.imwrite(file, samples, photometric="minisblack" if samples.ndim == 2 else "rgb")
    return file.getvalue()


def _check_image_count(count: int) -> int:
    if count > MAX_BATCH_IMAGES:
        raise make_request_error(
            f"Send at most {MAX_BATCH_IMAGES:,} images at once.", LimitExceededError
        )
    return count
