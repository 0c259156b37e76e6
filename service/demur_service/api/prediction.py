"""The prediction steps that the routes of all protocols share."""

import asyncio
from collections.abc import Sequence

from fastapi import Request

from demur_calibration.decision import Decision
from demur_core.errors import DemurError
from demur_service.api.dependencies import (
    get_caller,
    get_deployment,
    get_idempotency_key,
    get_runtime,
)
from demur_service.protocols.result_fields import DecisionWithLabels
from demur_service.runtime import Runtime
from demur_service.schemas.decisions import PredictionInput

_LABELS_BY_FINGERPRINT: dict[str, tuple[str, str]] = {}  # A registered model never changes.


async def predict_inputs(
    request: Request,
    inputs: Sequence[PredictionInput],
    policy: str | None,
    default_idempotency_key: str | None = None,
) -> list[Decision | DemurError]:
    """Apply the caller's rate limit, then call `PredictionService.predict`.

    `default_idempotency_key` is used if the request has no Idempotency-Key.
    """
    runtime, caller = await get_runtime(request), await get_caller(request)
    if len(inputs) > 1:
        runtime.rate_limiter.consume_batch(caller, len(inputs))
    idempotency_key = get_idempotency_key(request) or default_idempotency_key
    return await runtime.prediction_service.predict(
        get_deployment(request), inputs, caller.id, policy, idempotency_key
    )


async def attach_labels(runtime: Runtime, decision: Decision) -> DecisionWithLabels:
    """Return `decision` with the labels of its model, which may no longer be the active one."""
    if decision.model not in _LABELS_BY_FINGERPRINT:
        labels = await asyncio.to_thread(runtime.registry.get_labels, decision.model)
        _LABELS_BY_FINGERPRINT[decision.model] = labels
    return DecisionWithLabels(decision, _LABELS_BY_FINGERPRINT[decision.model])


async def attach_labels_to_results(
    runtime: Runtime, results: Sequence[Decision | DemurError]
) -> list[DecisionWithLabels | DemurError]:
    """Apply `attach_labels` to each decision in `results`, and keep each error."""
    return [
        result if isinstance(result, DemurError) else await attach_labels(runtime, result)
        for result in results
    ]
