"""Media types, and selection between them by the `Accept` header."""

import functools
import re

from python_multipart.multipart import parse_options_header

JSON = "application/json"
FHIR = "application/fhir+json"
DICOM = "application/dicom"
DICOM_JSON = "application/dicom+json"
DICOM_XML = "application/dicom+xml"

_MAX_MEDIA_RANGES = 32
_QUALITY_PATTERN = re.compile(rb"\d?\.?\d+")


@functools.lru_cache(maxsize=32)
def select_media_type(accept: str, *offered: str) -> str:
    """Return the `offered` media type that the header value `accept` prefers (RFC 9110).

    They rank by quality, then explicit before wildcard, then in the order offered. If none is
    acceptable, the first is returned: HTTP allows that, and clients send arbitrary defaults.
    """
    qualities = dict(map(_parse_media_range, accept.lower().split(",")[:_MAX_MEDIA_RANGES]))

    def compute_preference(media_type: str) -> tuple[float, bool]:
        ranges = (media_type, f"{media_type.partition('/')[0]}/*", "*/*")
        quality = next((qualities[r] for r in ranges if r in qualities), 0)
        return quality, quality > 0 and media_type in qualities

    return max(offered, key=compute_preference)


def _parse_media_range(text: str) -> tuple[str, float]:
    media_range, options = parse_options_header(text)
    quality = options.get(b"q", b"1")
    return media_range.decode("latin-1"), float(quality) if _QUALITY_PATTERN.fullmatch(
        quality
    ) else 1
