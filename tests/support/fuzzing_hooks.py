"""Schemathesis hooks: a `multipart/related` serializer, and valid images among random bytes."""

import schemathesis
from hypothesis import strategies
from schemathesis.transport.requests import REQUESTS_TRANSPORT
from schemathesis.transport.serialization import serialize_binary

from tests.support.images import encode_dicom, make_dicom_dataset, make_stained_pixels

IMAGE = encode_dicom(make_dicom_dataset(make_stained_pixels()))
# With random bytes alone, no request would get past the decoder.
schemathesis.openapi.format(
    "binary",
    strategies.just(IMAGE)
    | strategies.integers(0, len(IMAGE)).map(lambda length: IMAGE[:length])
    | strategies.binary(),
)


@REQUESTS_TRANSPORT.serializer("multipart/related")
def serialize_multipart_related(_context, value):
    part = serialize_binary(value)
    return {
        "data": b"--edge\r\nContent-Type: application/dicom\r\n\r\n" + part + b"\r\n--edge--",
        "headers": {"Content-Type": 'multipart/related; type="application/dicom"; boundary=edge'},
    }
