"""Example responses for the OpenAPI schema."""

_ACCEPTED_DECISION = {
    "id": "01a2b3c4d5e6f708192a3b4c5d6e7f80",
    "decision": "tumor",
    "abstained": False,
    "confidence": 0.9931,
    "threshold": 0.88,
    "model": "5f" * 32,
    "guarantee": {
        "certificate": "c7" * 32,
        "policy": "default",
        "status": "active",
        "delta": 0.005,
        "unit": "image",
        "population": "H&E colorectal tiles from our scanners",
        "demonstration": False,
        "bounds": {"fnr": {"at_most": 0.05}, "fpr": {"at_most": 0.02}},
    },
    "reason": None,
    "reference": None,
    "deployment": "default",
}
_ABSTENTION = _ACCEPTED_DECISION | {
    "decision": "abstain",
    "abstained": True,
    "reason": "low_confidence",
    "confidence": 0.61,
    "threshold": None,
}
DECISIONS = {"answer": {"value": _ACCEPTED_DECISION}, "abstention": {"value": _ABSTENTION}}
