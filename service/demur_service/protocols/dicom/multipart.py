"""`multipart/related` bodies of DICOM files, as DICOMweb sends them."""

import secrets
from collections.abc import Iterable, Iterator

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from demur_core.errors import LimitExceededError, MalformedRequestError, UnsupportedMediaTypeError
from demur_service.limits import MAX_BATCH_IMAGES
from demur_service.protocols.content_negotiation import DICOM

MULTIPART = "multipart/related"


def parse_boundary(content_type: str) -> bytes:
    """Return the boundary in the header value `content_type`.

    Raises:
        UnsupportedMediaTypeError: The type is not `multipart/related` with DICOM parts.
        MalformedRequestError: It has no boundary.
    """
    media_type, options = parse_options_header(content_type)
    part_type = options.get(b"type", b"").decode("latin-1").lower() or DICOM
    if (media_type.decode("latin-1").lower(), part_type) != (MULTIPART, DICOM):
        detail = f'Send DICOM files, as `{MULTIPART}; type="{DICOM}"`.'
        raise UnsupportedMediaTypeError(detail, code="not_multipart_dicom")
    if not options.get(b"boundary"):
        raise MalformedRequestError("The Content-Type names no boundary.", code="bad_multipart")
    return options[b"boundary"]


def split_parts(body: bytes, boundary: bytes) -> list[bytes]:
    """Return the content of each part of `body`.

    Raises:
        MalformedRequestError: `body` is empty, truncated or invalid.
        LimitExceededError: It has more than MAX_BATCH_IMAGES parts.
    """
    parts: list[list[bytes]] = []
    end_events = []

    def begin_part() -> None:
        if len(parts) == MAX_BATCH_IMAGES:
            raise LimitExceededError(
                f"Send at most {MAX_BATCH_IMAGES:,} instances.", code="bad_multipart"
            )
        parts.append([])

    try:
        MultipartParser(
            boundary,
            {
                "on_part_begin": begin_part,
                "on_part_data": lambda data, start, end: parts[-1].append(data[start:end]),
                "on_end": lambda: end_events.append(True),
            },
        ).write(body)
    except FormParserError:
        raise MalformedRequestError(
            "The multipart body cannot be parsed.", code="bad_multipart"
        ) from None
    if not (end_events and parts):
        detail = "The multipart body is empty, or ends before its closing boundary."
        raise MalformedRequestError(detail, code="bad_multipart")
    return [b"".join(chunks) for chunks in parts]


class MultipartEncoder:
    """Encodes one body, whose header value is `content_type`."""

    def __init__(self) -> None:
        self._boundary = secrets.token_hex(16)
        self.content_type = f'{MULTIPART}; type="{DICOM}"; boundary={self._boundary}'

    def encode_files(self, files: Iterable[bytes]) -> Iterator[bytes]:
        """Yield the chunks of a body with one part for each of `files`."""
        for file in files:
            yield f"--{self._boundary}\r\nContent-Type: {DICOM}\r\n\r\n".encode() + file + b"\r\n"
        yield f"--{self._boundary}--".encode()
