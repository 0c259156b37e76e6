"""The requests of the synchronous and the asynchronous client, with their response parsers."""

import itertools
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx
from pydantic import BaseModel, ValidationError

from demur_calibration.certificate import Certificate
from demur_calibration.decision import Decision
from demur_core.errors import BadInput
from demur_service.schemas.decisions import BatchResults
from demur_service.schemas.jobs import CalibrationJob
from demur_service.schemas.problem import ProblemDocument
from demur_service.schemas.reviews import FeedbackResponse, Lease, ReviewQueue

File = bytes | str | os.PathLike[str]
"""A file's content, or its path. Its name is never sent."""

# Well under the service's limits, so that a slow model still responds before the timeout.
_MAX_BATCH_IMAGES = 128
_MAX_BATCH_BYTES = 32 * 2**20


class ServiceError(BadInput):
    """The service responded with an error.

    Attributes:
        status: The HTTP status.
        code: The cause, for programs.
        detail: The cause, for people.
        retry_after_s: The `Retry-After` header, or 0.
    """

    def __init__(self, response: httpx.Response) -> None:
        self.status = response.status_code
        retry_after = response.headers.get("retry-after", "")
        self.retry_after_s = int(retry_after) if retry_after.isdecimal() else 0
        try:
            problem = ProblemDocument.model_validate_json(response.content)
            self.code, self.detail = problem.code, problem.detail
        except ValidationError:  # The response of a proxy or of another server.
            self.code, self.detail = "not_demur", "The response did not come from a demur service."
        super().__init__(f"{self.status} {self.code}: {self.detail}")


class PolicyStatus(BaseModel):
    status: str


class ServedCertificate(BaseModel):
    """The certificate that decides a key's images now, and the status of each policy for it."""

    deployment: str
    certificate: str
    labels: tuple[str, str]
    demonstration: bool
    policies: dict[str, PolicyStatus]


@dataclass(frozen=True)
class RequestSpec[T]:
    """A request and its response parser. A retry reuses the idempotency key."""

    method: str
    path: str
    parse: Callable[[bytes], T]
    arguments: dict[str, Any] = field(default_factory=dict)
    takes_deployment: bool = False
    idempotency_key: str = field(default_factory=lambda: uuid.uuid4().hex)

    def build_request(
        self, http: httpx.Client | httpx.AsyncClient, deployment: str | None
    ) -> httpx.Request:
        headers = {"Idempotency-Key": self.idempotency_key}
        request = http.build_request(self.method, self.path, headers=headers, **self.arguments)
        if deployment and self.takes_deployment:
            request.url = request.url.copy_add_param("deployment", deployment)
        return request

    def parse_response(self, response: httpx.Response) -> T:
        """Return the parsed body. An error status or an unexpected body raises ServiceError."""
        if not response.is_success:
            raise ServiceError(response)
        try:
            return self.parse(response.content)
        except ValidationError as error:
            raise ServiceError(response) from error


def predict_image(
    image: File, policy: str | None, reference: str | None, group: str | None
) -> RequestSpec[Decision]:
    arguments: dict[str, Any]
    if reference or group:  # In the body, because proxies log query strings.
        fields = _drop_none(policy=policy, reference=reference, group=group)
        arguments = {"data": fields, "files": {"file": ("image", _read_file(image))}}
    else:
        arguments = {"params": _drop_none(policy=policy), "content": _read_file(image)}
    return RequestSpec(
        "POST", "/v1/predict", _make_parser(Decision), arguments, takes_deployment=True
    )


def predict_batches(
    images: Iterable[File],
    policy: str | None,
    references: Iterable[str] | None,
    group: str | None,
    batch_size: int,
) -> Iterator[RequestSpec[BatchResults]]:
    """Yield requests of at most `batch_size` images. Files are read one request at a time."""
    if isinstance(images, bytes | str):
        raise TypeError("predict_batch takes many images; for one, use predict")
    image_references: Iterator[tuple[File, str]]
    if references is None:
        image_references = ((image, "") for image in images)
    else:  # Zipped eagerly, so that unequal lengths fail before anything is sent.
        image_references = iter(list(zip(images, references, strict=True)))
    while True:
        files, batch_references, size_bytes = [], [], 0
        for image, reference in itertools.islice(image_references, batch_size):
            files.append(("file", ("image", content := _read_file(image))))
            batch_references.append(reference)
            size_bytes += len(content)
            if size_bytes >= _MAX_BATCH_BYTES:
                break
        if not files:
            return
        fields = _drop_none(
            policy=policy,
            group=group,
            reference=batch_references if any(batch_references) else None,
        )
        arguments = {"data": fields, "files": files}
        yield RequestSpec(
            "POST",
            "/v1/predict/batch",
            _make_parser(BatchResults),
            arguments,
            takes_deployment=True,
        )


def get_batch_size() -> RequestSpec[int]:
    """The service refuses a batch with more images than the key's `rate_per_minute`."""

    def parse_batch_size(body: bytes) -> int:
        return min(
            _MAX_BATCH_IMAGES,
            _make_parser(_KeyRateLimit)(body).rate_per_minute or _MAX_BATCH_IMAGES,
        )

    return RequestSpec("GET", "/v1/key", parse_batch_size)


def get_decision(decision_id: str) -> RequestSpec[Decision]:
    return RequestSpec("GET", f"/v1/decisions/{quote(decision_id, '')}", _make_parser(Decision))


def get_served_certificate() -> RequestSpec[ServedCertificate]:
    return RequestSpec("GET", "/v1/promise", _make_parser(ServedCertificate), takes_deployment=True)


def get_labels(certificate_id: str) -> RequestSpec[tuple[str, str]]:
    arguments = {"params": {"certificate": certificate_id}}
    return RequestSpec(
        "GET",
        "/v1/promise",
        lambda body: _make_parser(_CertificateLabels)(body).labels,
        arguments,
        takes_deployment=True,
    )


def list_reviews(drawn_only: bool, after: int, limit: int) -> RequestSpec[ReviewQueue]:
    arguments = {"params": {"drawn_only": drawn_only, "after": after, "limit": limit}}
    return RequestSpec(
        "GET", "/v1/reviews", _make_parser(ReviewQueue), arguments, takes_deployment=True
    )


def get_review_image(decision_id: str) -> RequestSpec[bytes]:
    return RequestSpec(
        "GET", f"/v1/reviews/{quote(decision_id, '')}/image", bytes, takes_deployment=True
    )


def lease_review(session: str, drawn_only: bool) -> RequestSpec[Lease]:
    body = {"session": session, "drawn_only": drawn_only}
    return RequestSpec(
        "POST", "/v1/reviews/lease", _make_parser(Lease), {"json": body}, takes_deployment=True
    )


def submit_feedback(
    decision_id: str, label: str, subgroups: Mapping[str, str] | None, overwrite: bool
) -> RequestSpec[FeedbackResponse]:
    body: dict[str, Any] = {"id": decision_id, "label": label, "subgroups": dict(subgroups or {})}
    if not overwrite:
        body["previous_label"] = None
    return RequestSpec(
        "POST",
        "/v1/feedback",
        _make_parser(FeedbackResponse),
        {"json": body},
        takes_deployment=True,
    )


def start_calibration(
    scores: File | None, images: File | None, options: Mapping[str, Any]
) -> RequestSpec[CalibrationJob]:
    files = {
        name: (name, _read_file(f)) for name, f in _drop_none(scores=scores, images=images).items()
    }
    if len(files) != 1:
        raise BadInput("give either scores (a table) or images (a zip)")
    fields = _drop_none(**options)
    if isinstance(fields.get("labels"), list | tuple):
        fields["labels"] = ",".join(fields["labels"])
    arguments = {"data": fields, "files": files}
    return RequestSpec(
        "POST",
        "/v1/admin/calibrations",
        _make_parser(CalibrationJob),
        arguments,
        takes_deployment=True,
    )


def get_calibration(job_id: str) -> RequestSpec[CalibrationJob]:
    return RequestSpec(
        "GET", f"/v1/admin/calibrations/{quote(job_id, '')}", _make_parser(CalibrationJob)
    )


def get_certificate(certificate_id: str) -> RequestSpec[Certificate]:
    return RequestSpec(
        "GET", f"/v1/admin/certificates/{quote(certificate_id, '')}", Certificate.parse
    )


def activate_certificate(certificate_id: str) -> RequestSpec[None]:
    path = f"/v1/admin/certificates/{quote(certificate_id, '')}/activate"
    return RequestSpec("POST", path, lambda _: None, takes_deployment=True)


class _KeyRateLimit(BaseModel):
    rate_per_minute: int | None


class _CertificateLabels(BaseModel):
    labels: tuple[str, str]


def _make_parser[Parsed: BaseModel](model_type: type[Parsed]) -> Callable[[bytes], Parsed]:
    # A later release of the service may send more fields.
    return lambda content: model_type.model_validate_json(content, extra="ignore")


def _drop_none(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _read_file(file: File) -> bytes:
    return file if isinstance(file, bytes) else Path(file).read_bytes()
