"""Decisions as the output tensors of the Open Inference Protocol v2."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from demur_calibration.decision import Decision
from demur_core.errors import DemurError
from demur_service.protocols.open_inference.request import (
    LENGTH_BYTES,
    InferenceRequest,
    Output,
    make_request_error,
)
from demur_service.schemas.deployments import DEFAULT_DEPLOYMENT

MODEL_NAME = "demur"


@dataclass(frozen=True)
class _OutputSpec:
    """An output tensor, with one element for each image's decision or error."""

    datatype: str
    get_decision_value: Callable[[Decision], object]
    get_error_value: Callable[[DemurError], object] = lambda _: ""


OUTPUTS = {
    "decision": _OutputSpec("BYTES", lambda decision: decision.decision),
    "abstained": _OutputSpec("BOOL", lambda decision: decision.abstained, lambda _: True),
    "reason": _OutputSpec("BYTES", lambda decision: decision.reason or ""),
    "confidence": _OutputSpec("FP64", lambda decision: decision.confidence, lambda _: None),
    "id": _OutputSpec("BYTES", lambda decision: decision.id),
    "guarantee": _OutputSpec("BYTES", lambda decision: decision.guarantee.model_dump_json()),
    "error": _OutputSpec("BYTES", lambda _: "", DemurError.format_with_code),
}


def check_outputs(request: InferenceRequest) -> None:
    """Raise MalformedRequestError if `request` names an output that is not in OUTPUTS."""
    if any(output.name not in OUTPUTS for output in request.outputs):
        raise make_request_error(f"An output is unknown; the outputs: {', '.join(OUTPUTS)}.")


def encode_response(
    request: InferenceRequest, results: Sequence[Decision | DemurError], first_decision: Decision
) -> tuple[bytes, bytes]:
    """Return the JSON header and the binary tensors that follow it.

    The header states the guarantee of `first_decision`, whichever outputs were requested.
    """
    outputs, binary_data = [], []
    for output in request.outputs or [Output(name=name) for name in OUTPUTS]:
        spec = OUTPUTS[output.name]
        values = [
            spec.get_error_value(result)
            if isinstance(result, DemurError)
            else spec.get_decision_value(result)
            for result in results
        ]
        entry: dict[str, Any] = {
            "name": output.name,
            "datatype": spec.datatype,
            "shape": [len(values)],
        }
        is_binary = output.parameters.binary_data if output.parameters else None
        if request.parameters.binary_data_output if is_binary is None else is_binary:
            binary_data.append(_encode_binary_tensor(spec.datatype, values))
            entry["parameters"] = {"binary_data_size": len(binary_data[-1])}
        else:
            entry["data"] = values
        outputs.append(entry)
    guarantee = first_decision.guarantee
    header = {
        "model_name": MODEL_NAME,
        "model_version": guarantee.certificate,
        "id": request.id or first_decision.id,
        "parameters": {
            "deployment": first_decision.deployment or DEFAULT_DEPLOYMENT,
            "model": first_decision.model,
            "demonstration": guarantee.demonstration,
            "guarantee": guarantee.model_dump_json(),
        },
        "outputs": outputs,
    }
    return json.dumps(header).encode(), b"".join(binary_data)


def _encode_binary_tensor(datatype: str, values: Sequence[object]) -> bytes:
    if datatype == "BYTES":
        texts = [str(value).encode() for value in values]
        return b"".join(len(text).to_bytes(LENGTH_BYTES, "little") + text for text in texts)
    return np.array(values, {"BOOL": "?", "FP64": "<f8"}[datatype]).tobytes()  # None gives NaN.
