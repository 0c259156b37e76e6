"""Clients of a demur service. A retry never repeats a decision, a label or a calibration."""

import asyncio
import os
import ssl
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import httpx
import tenacity

from demur.client import request_specs
from demur.client.request_specs import File, RequestSpec, ServedCertificate, ServiceError
from demur_calibration.certificate import Certificate
from demur_calibration.decision import Decision
from demur_core.errors import BadInput
from demur_service.schemas.deployments import validate_deployment_name
from demur_service.schemas.jobs import CalibrationJob
from demur_service.schemas.problem import ProblemDocument
from demur_service.schemas.reviews import FeedbackResponse, QueuedCase, ReviewQueue

__all__ = ["AsyncClient", "Client", "ServiceError"]


DEFAULT_URL = "http://127.0.0.1:8000"
_RETRYABLE_STATUSES = (429, 502, 503, 504)
_POLL_INTERVAL_S = 0.25
_BACKOFF = tenacity.wait_random_exponential(multiplier=0.25, max=8)


class _BaseClient(ABC):
    def __init__(
        self,
        url: str = DEFAULT_URL,
        key: str | None = None,
        *,
        deployment: str | None = None,
        timeout_s: float = 120,
        retries: int = 4,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        """Configure the client. No request is sent yet.

        Args:
            url: The service's base URL.
            key: The API key. Default: DEMUR_KEY, then DEMUR_ADMIN_KEY.
            deployment: The deployment that predicts, calibrates and activates, and whose review
                queue is read. Default: the key's binding, else `default` and all queues.
            timeout_s: The timeout of each connect, read and write.
            retries: The maximum number of retries after a connection error, 429, 502, 503 or 504.
            tls: A context with a private CA or a client certificate.

        Raises:
            BadInput: `url` or `deployment` is invalid, or there is no valid key.
        """
        key = (key or os.getenv("DEMUR_KEY") or os.getenv("DEMUR_ADMIN_KEY") or "").strip()
        if not (key and key.isascii() and key.isprintable()):
            raise BadInput("the service needs a key, in ASCII: pass one, or set DEMUR_KEY")
        self._url = _parse_url(url)
        self._deployment = None if deployment is None else validate_deployment_name(deployment)
        self._batch_size: int | None = None
        self._review_session = uuid.uuid4().hex
        self._retry_options: dict[str, Any] = {
            "retry": tenacity.retry_if_exception(_is_retryable),
            "stop": tenacity.stop_after_attempt(retries + 1),
            "wait": _compute_retry_delay_s,
            "reraise": True,
        }
        self._create_http_client(
            base_url=self._url,
            headers={"Authorization": f"Bearer {key}"},
            timeout=timeout_s,
            verify=tls or True,
            # Never send loopback traffic, which holds images, through HTTP_PROXY.
            trust_env=self._url.host not in ("localhost", "127.0.0.1", "::1"),
        )

    @abstractmethod
    def _create_http_client(self, **options: Any) -> None: ...

    @contextmanager
    def _translate_transport_error(self) -> Iterator[None]:
        try:
            yield
        except httpx.TransportError as error:
            cause = str(error) or type(error).__name__
            raise ConnectionError(
                f"no response from {self._url.netloc.decode()}: {cause}"
            ) from error


class Client(_BaseClient):
    """A synchronous client of a demur service.

    Every method raises ServiceError for an error response, and ConnectionError if the service is
    unreachable.

    >>> with Client("http://127.0.0.1:8000", key) as client:
    ...     client.predict("tile.png").decision
    'tumor'
    """

    def predict(
        self,
        image: File,
        *,
        policy: str | None = None,
        reference: str | None = None,
        group: str | None = None,
    ) -> Decision:
        """Return the decision on one image.

        Args:
            image: A path, or a file's content.
            policy: The name of one of the active certificate's policies.
            reference: The caller's id of the image, recorded with the decision.
            group: The id of the image's patient or other group. Only its keyed hash is stored.
        """
        return self._send_request(request_specs.predict_image(image, policy, reference, group))

    def predict_batch(
        self,
        images: Iterable[File],
        *,
        policy: str | None = None,
        references: Iterable[str] | None = None,
        group: str | None = None,
    ) -> list[Decision | ProblemDocument]:
        """Return one result per image, in order: a decision, or a problem if it is unreadable.

        Any number of images is split into requests. `references` has one item per image; the other
        arguments are those of `predict`.
        """
        batch_size = self.get_batch_size()
        batches = request_specs.predict_batches(images, policy, references, group, batch_size)
        return [result for batch in batches for result in self._send_request(batch).results]

    def get_batch_size(self) -> int:
        """Return the maximum number of images that `predict_batch` sends in one request."""
        self._batch_size = self._batch_size or self._send_request(request_specs.get_batch_size())
        return self._batch_size

    def get_served_certificate(self) -> ServedCertificate:
        """Return the id, labels and policy statuses of the certificate that decides now."""
        return self._send_request(request_specs.get_served_certificate())

    def decision(self, decision_id: str) -> Decision:
        """Return a past decision from the audit log."""
        return self._send_request(request_specs.get_decision(decision_id))

    def labels(self, certificate_id: str) -> tuple[str, str]:
        """Return a certificate's class names, negative first."""
        return self._send_request(request_specs.get_labels(certificate_id))

    def reviews(self, *, drawn_only: bool = False, after: int = 0, limit: int = 100) -> ReviewQueue:
        """Return a page of at most `limit` unlabelled images of the review queue.

        `drawn_only` selects those sampled for audit. A page's `next` is the next page's `after`.
        """
        return self._send_request(request_specs.list_reviews(drawn_only, after, limit))

    def lease_review(self, *, drawn_only: bool = False) -> QueuedCase | None:
        """Lease the oldest unlabelled image that no other reviewer holds; None if there is none.

        With `drawn_only`, only images sampled for audit are considered.
        """
        return self._send_request(request_specs.lease_review(self._review_session, drawn_only)).case

    def review_image(self, decision_id: str) -> bytes:
        """Return a queued image as PNG. Its queue entry must have an `image_url`."""
        return self._send_request(request_specs.get_review_image(decision_id))

    def feedback(
        self,
        decision_id: str,
        label: str,
        *,
        subgroups: Mapping[str, str] | None = None,
        overwrite: bool = True,
    ) -> FeedbackResponse:
        """Submit a past decision's true label, or `unknown`. A later label corrects it.

        `subgroups` gives the image's value in each subgroup column of the certificate.
        With `overwrite=False`, a decision that already has a different label raises ServiceError
        with the code `label_conflict`.
        """
        return self._send_request(
            request_specs.submit_feedback(decision_id, label, subgroups, overwrite)
        )

    def calibrate(
        self, *, scores: File | None = None, images: File | None = None, **options: Any
    ) -> CalibrationJob:
        """Start a calibration job, and return it once it has succeeded or failed.

        Args:
            scores: A score table. Give either this or `images`.
            images: A zip of labelled images.
            options: The options of `demur calibrate`, such as `target`.
        """
        job = self._send_request(request_specs.start_calibration(scores, images, options))
        while not job.is_finished:
            time.sleep(_POLL_INTERVAL_S)
            job = self._send_request(request_specs.get_calibration(job.id))
        return job

    def certificate(self, certificate_id: str) -> Certificate:
        """Return a stored certificate."""
        return self._send_request(request_specs.get_certificate(certificate_id))

    def activate(self, certificate_id: str) -> None:
        """Serve this certificate in the client's deployment, which is created if it is new."""
        self._send_request(request_specs.activate_certificate(certificate_id))

    def close(self) -> None:
        """Close the connections. A `with` block does this on exit."""
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _create_http_client(self, **options: Any) -> None:
        self._http = httpx.Client(**options)

    def _send_request[T](self, spec: RequestSpec[T]) -> T:
        def send_once() -> T:
            with self._translate_transport_error():
                request = spec.build_request(self._http, self._deployment)
                return spec.parse_response(self._http.send(request))

        return tenacity.Retrying(**self._retry_options)(send_once)


class AsyncClient(_BaseClient):
    """The asyncio counterpart of `Client`, with the same arguments, results and errors."""

    async def predict(
        self,
        image: File,
        *,
        policy: str | None = None,
        reference: str | None = None,
        group: str | None = None,
    ) -> Decision:
        return await self._send_request(
            request_specs.predict_image(image, policy, reference, group)
        )

    async def predict_batch(
        self,
        images: Iterable[File],
        *,
        policy: str | None = None,
        references: Iterable[str] | None = None,
        group: str | None = None,
    ) -> list[Decision | ProblemDocument]:
        self._batch_size = self._batch_size or await self._send_request(
            request_specs.get_batch_size()
        )
        batches = request_specs.predict_batches(images, policy, references, group, self._batch_size)
        return [result for batch in batches for result in (await self._send_request(batch)).results]

    async def decision(self, decision_id: str) -> Decision:
        return await self._send_request(request_specs.get_decision(decision_id))

    async def labels(self, certificate_id: str) -> tuple[str, str]:
        return await self._send_request(request_specs.get_labels(certificate_id))

    async def reviews(
        self, *, drawn_only: bool = False, after: int = 0, limit: int = 100
    ) -> ReviewQueue:
        return await self._send_request(request_specs.list_reviews(drawn_only, after, limit))

    async def lease_review(self, *, drawn_only: bool = False) -> QueuedCase | None:
        return (
            await self._send_request(request_specs.lease_review(self._review_session, drawn_only))
        ).case

    async def review_image(self, decision_id: str) -> bytes:
        return await self._send_request(request_specs.get_review_image(decision_id))

    async def feedback(
        self,
        decision_id: str,
        label: str,
        *,
        subgroups: Mapping[str, str] | None = None,
        overwrite: bool = True,
    ) -> FeedbackResponse:
        return await self._send_request(
            request_specs.submit_feedback(decision_id, label, subgroups, overwrite)
        )

    async def calibrate(
        self, *, scores: File | None = None, images: File | None = None, **options: Any
    ) -> CalibrationJob:
        job = await self._send_request(request_specs.start_calibration(scores, images, options))
        while not job.is_finished:
            await asyncio.sleep(_POLL_INTERVAL_S)
            job = await self._send_request(request_specs.get_calibration(job.id))
        return job

    async def certificate(self, certificate_id: str) -> Certificate:
        return await self._send_request(request_specs.get_certificate(certificate_id))

    async def activate(self, certificate_id: str) -> None:
        await self._send_request(request_specs.activate_certificate(certificate_id))

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _create_http_client(self, **options: Any) -> None:
        self._http = httpx.AsyncClient(**options)

    async def _send_request[T](self, spec: RequestSpec[T]) -> T:
        async def send_once() -> T:
            with self._translate_transport_error():
                request = spec.build_request(self._http, self._deployment)
                return spec.parse_response(await self._http.send(request))

        return await tenacity.AsyncRetrying(**self._retry_options)(send_once)


def _parse_url(text: str) -> httpx.URL:
    message = f"the service's address must look like {DEFAULT_URL}"
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL as error:
        raise BadInput(message) from error
    if url.scheme not in ("http", "https") or not url.host:
        raise BadInput(message)
    return url


def _is_retryable(error: BaseException) -> bool:
    if isinstance(error, ServiceError):
        return error.status in _RETRYABLE_STATUSES
    return isinstance(error, ConnectionError)


def _compute_retry_delay_s(state: tenacity.RetryCallState) -> float:
    """Return Retry-After plus exponential backoff with jitter, which desynchronises clients."""
    error = state.outcome.exception() if state.outcome else None
    retry_after_s = error.retry_after_s if isinstance(error, ServiceError) else None
    return (retry_after_s or 0) + _BACKOFF(state)
