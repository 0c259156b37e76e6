"""Routes for review: the queue, its leases and images, labels, and trust in client keys."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from demur_core.errors import NotFoundError, QueueFullError
from demur_service.api.dependencies import (
    IDEMPOTENCY_PARAMETER,
    CallerDependency,
    DeploymentFilter,
    IdParameter,
    RequestedDeployment,
    RuntimeDependency,
    get_idempotency_key,
)
from demur_service.api.responses import describe_error_responses
from demur_service.api.route_options import declare_route
from demur_service.inference.prediction_service import hash_idempotency_key
from demur_service.monitoring.feedback import (
    FEEDBACK_KIND,
    get_subgroup_values,
    parse_label,
    parse_subgroups,
)
from demur_service.monitoring.labelling import submit_label
from demur_service.monitoring.review_queue import QueueReader
from demur_service.runtime import Runtime
from demur_service.schemas.decisions import DECISION_KIND, DecisionAuditRecord
from demur_service.schemas.reviews import (
    Feedback,
    FeedbackResponse,
    ImageCounts,
    LabelledCases,
    LabelSource,
    LabelSources,
    Lease,
    LeaseRequest,
    QueuedCase,
    ReviewQueue,
    Text,
    TrustChange,
)
from demur_service.storage import audit_log, review_images, review_leases, trusted_keys
from demur_service.storage.labels import LabelRecord
from demur_service.storage.reviews import count_unlabelled
from demur_service.storage.site_samples import count_awaited

FEEDBACK_PATH = "/v1/feedback"
REVIEWS_PATH = "/v1/reviews"
_LABEL_SOURCES_PATH = "/v1/admin/watch/label-sources"

PageSize = Annotated[int, Query(ge=1, le=1000)]

router = APIRouter(tags=["reviews"])


@router.get(REVIEWS_PATH, responses=describe_error_responses(404))
@declare_route(roles={"reviewer"})
def list_reviews(
    runtime: RuntimeDependency,
    deployment: DeploymentFilter,
    drawn_only: Annotated[
        bool, Query(description="Only the images sampled for audit since the last resume.")
    ] = False,
    after: Annotated[int, Query(ge=0, le=2**53)] = 0,
    limit: PageSize = 100,
) -> ReviewQueue:
    """Abstentions and audit samples that lack a label, oldest first, without the model's answer."""
    runtime.monitoring.process_pending_records()
    with _open_queue_reader(runtime, deployment) as reader:
        return reader.list_unlabelled(drawn_only, after, limit)


@router.post(REVIEWS_PATH + "/lease", responses=describe_error_responses(400, 404))
@declare_route(roles={"reviewer"})
def lease_review(
    lease_request: LeaseRequest,
    runtime: RuntimeDependency,
    deployment: DeploymentFilter,
    caller: CallerDependency,
) -> Lease:
    """Get one image that no other session is reviewing. It replaces this session's last lease."""
    runtime.monitoring.process_pending_records()
    lease = review_leases.acquire_lease(runtime.database, deployment, caller.id, lease_request)
    with _open_queue_reader(runtime, deployment) as reader:
        return Lease(
            case=reader.get_entry(lease.decision_id) if lease else None,
            expires_at=lease.expires_at if lease else None,
            waiting=count_unlabelled(reader.connection, deployment, lease_request.drawn_only),
            priority=count_awaited(reader.connection, deployment),
        )


@router.delete(REVIEWS_PATH + "/lease", status_code=204)
@declare_route(roles={"reviewer"})
def release_review(
    runtime: RuntimeDependency, caller: CallerDependency, session: Text = "default"
) -> None:
    """Make this session's image available to others."""
    review_leases.release_lease(runtime.database, caller.id, session)


@router.get(REVIEWS_PATH + "/labelled", responses=describe_error_responses(404))
@declare_route(roles={"reviewer"})
def list_labelled_reviews(
    runtime: RuntimeDependency,
    caller: CallerDependency,
    deployment: DeploymentFilter,
    limit: PageSize = 100,
) -> LabelledCases:
    """The images that have this key's label, most recently labelled first."""
    runtime.monitoring.process_pending_records()
    with _open_queue_reader(runtime, deployment) as reader:
        return LabelledCases(cases=reader.list_labelled_by(caller.id, limit))


@router.get(REVIEWS_PATH + "/unknown", responses=describe_error_responses(404))
@declare_route(roles={"reviewer"})
def list_unknown_reviews(
    runtime: RuntimeDependency, deployment: DeploymentFilter, limit: PageSize = 100
) -> LabelledCases:
    """The images sampled for audit that anyone has labelled `unknown`, newest first."""
    runtime.monitoring.process_pending_records()
    with _open_queue_reader(runtime, deployment) as reader:
        return LabelledCases(cases=reader.list_unknown(limit))


@router.get(REVIEWS_PATH + "/{id}", responses=describe_error_responses(404))
@declare_route(roles={"reviewer"})
def get_review(
    id: IdParameter, runtime: RuntimeDependency, deployment: DeploymentFilter
) -> QueuedCase:
    """A queued image, with its current label."""
    runtime.monitoring.process_pending_records()
    with _open_queue_reader(runtime, deployment) as reader:
        return reader.get_entry(id)


@router.get(
    REVIEWS_PATH + "/{id}/image",
    response_class=Response,
    responses={200: {"content": {"image/png": {}}}, **describe_error_responses(404)},
)
@declare_route(roles={"reviewer"})
def get_review_image(
    id: IdParameter, runtime: RuntimeDependency, deployment: DeploymentFilter
) -> Response:
    """A queued image's pixels, if an admin has turned their storage on."""
    if deployment:
        get_review(id, runtime, deployment)  # Raises for another deployment's image.
    headers = {"Cache-Control": "no-store"}  # A browser's cache would outlive the expiry.
    return Response(
        review_images.get_image(runtime.database, id), media_type="image/png", headers=headers
    )


@router.post(
    FEEDBACK_PATH,
    responses=describe_error_responses(400, 404, 409),
    openapi_extra={"parameters": [IDEMPOTENCY_PARAMETER]},
)
@declare_route(roles={"client", "reviewer"})
def submit_feedback(
    feedback: Feedback,
    request: Request,
    runtime: RuntimeDependency,
    caller: CallerDependency,
    deployment: RequestedDeployment,
) -> FeedbackResponse:
    """The true label of a past decision. Send another to correct it.

    A client key may label its own decisions, but its labels count only if an admin trusts it.
    """
    record = audit_log.find_record(runtime.database, feedback.id)
    by_client = caller.role == "client"
    if not record or record.kind != DECISION_KIND or (by_client and record.actor != caller.id):
        raise _make_unknown_decision_error()
    body = DecisionAuditRecord.model_validate_json(record.body)
    # A bound client keeps the decisions that it got before it was bound.
    if deployment not in (None, body.deployment) and not (by_client and caller.deployment):
        raise _make_unknown_decision_error()
    certificate_id = body.response.guarantee.certificate
    labels = runtime.monitoring.get_labels(certificate_id)
    subgroup_values = get_subgroup_values(runtime.monitoring.get_certificate(certificate_id))
    label = LabelRecord(
        decision=record.id,
        sequence=record.sequence,
        label=feedback.label,
        truth=parse_label(feedback.label, labels),
        subgroups=parse_subgroups(feedback.subgroups, subgroup_values),
        by_client=by_client,
    )
    key = get_idempotency_key(request)  # Without it, a late retry would undo a correction.
    idempotency_hash = key and hash_idempotency_key(caller.id, key, body.deployment, FEEDBACK_KIND)
    return submit_label(runtime.database, feedback, label, labels, caller.id, idempotency_hash)


@router.get(_LABEL_SOURCES_PATH)
def list_label_sources(runtime: RuntimeDependency) -> LabelSources:
    """Each client key: whether it is trusted, and how many of its labels count or are ignored."""
    runtime.monitoring.process_pending_records()
    with runtime.database.read() as connection:
        return LabelSources(sources=trusted_keys.list_label_sources(connection))


@router.put(_LABEL_SOURCES_PATH + "/{id}", responses=describe_error_responses(400, 404))
def set_key_trust(
    id: IdParameter, change: TrustChange, runtime: RuntimeDependency, caller: CallerDependency
) -> LabelSource:
    """Count all of a client key's labels, past and future, or withdraw them all."""
    if not runtime.monitoring.process_pending_records():
        raise QueueFullError("audit records")
    trusted_keys.set_key_trust(runtime.database, id, change.trusted, caller.id)
    with runtime.database.read() as connection:
        return next(
            source for source in trusted_keys.list_label_sources(connection) if source.key == id
        )


@router.get("/v1/admin/watch/images")
def count_review_images(
    runtime: RuntimeDependency, keep_images_s: Annotated[int, Query(ge=0, le=10**9)] = 0
) -> ImageCounts:
    """How many images are stored for review, and how many a shorter retention would delete."""
    with runtime.database.read() as connection:
        return review_images.count_images(connection, keep_images_s)


def _make_unknown_decision_error() -> NotFoundError:
    return NotFoundError("This key can label no decision with this id.", code="unknown_decision")


@contextmanager
def _open_queue_reader(runtime: Runtime, deployment: str | None) -> Iterator[QueueReader]:
    with runtime.database.read() as connection:
        yield QueueReader(
            connection,
            deployment,
            runtime.monitoring.get_certificate,
            runtime.monitoring.get_labels,
        )
