"""Selective classification with certified error rates.

Each public name is imported on first access, so that `import demur` is fast.
"""

import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from demur.bulk.prediction import predict as predict
    from demur.bulk.scoring import score as score
    from demur.client.client import AsyncClient as AsyncClient
    from demur.client.client import Client as Client
    from demur.client.client import ServiceError as ServiceError
    from demur.packaging import package as package
    from demur_calibration.baselines.bounds import binary_loss_bound as binary_loss_bound
    from demur_calibration.baselines.grid import threshold_bounds as threshold_bounds
    from demur_calibration.baselines.simulation import simulate_scores as simulate_scores
    from demur_calibration.calibrate import calibrate_scores
    from demur_calibration.calibrate import certify as certify
    from demur_calibration.certificate import Certificate as Certificate
    from demur_calibration.decision import Decision as Decision
    from demur_calibration.estimator import AbstainingClassifier as AbstainingClassifier
    from demur_calibration.evaluation import evaluate as evaluate
    from demur_calibration.planning.sample_size import plan as plan
    from demur_calibration.policy import Policy as Policy
    from demur_calibration.reporting.html import render_report as render_report
    from demur_calibration.risk_coverage import Selector as Selector
    from demur_calibration.risk_coverage import coverage as coverage
    from demur_calibration.risk_coverage import risk_coverage_curve as risk_coverage_curve
    from demur_calibration.risk_coverage import selective_risk as selective_risk
    from demur_calibration.tables.score_table import read_score_table as read_score_table
    from demur_calibration.thresholds import Thresholds as Thresholds
    from demur_core.errors import BadInput as BadInput
    from demur_core.errors import CheckFailed as CheckFailed
    from demur_core.errors import NotCertifiable as NotCertifiable

    calibrate = calibrate_scores

_LAZY_IMPORTS = {
    "AbstainingClassifier": "demur_calibration.estimator:AbstainingClassifier",
    "AsyncClient": "demur.client.client:AsyncClient",
    "BadInput": "demur_core.errors:BadInput",
    "Certificate": "demur_calibration.certificate:Certificate",
    "CheckFailed": "demur_core.errors:CheckFailed",
    "Client": "demur.client.client:Client",
    "Decision": "demur_calibration.decision:Decision",
    "NotCertifiable": "demur_core.errors:NotCertifiable",
    "Policy": "demur_calibration.policy:Policy",
    "Selector": "demur_calibration.risk_coverage:Selector",
    "ServiceError": "demur.client.client:ServiceError",
    "Thresholds": "demur_calibration.thresholds:Thresholds",
    "binary_loss_bound": "demur_calibration.baselines.bounds:binary_loss_bound",
    "calibrate": "demur_calibration.calibrate:calibrate_scores",
    "certify": "demur_calibration.calibrate:certify",
    "coverage": "demur_calibration.risk_coverage:coverage",
    "evaluate": "demur_calibration.evaluation:evaluate",
    "package": "demur.packaging:package",
    "plan": "demur_calibration.planning.sample_size:plan",
    "predict": "demur.bulk.prediction:predict",
    "read_score_table": "demur_calibration.tables.score_table:read_score_table",
    "render_report": "demur_calibration.reporting.html:render_report",
    "risk_coverage_curve": "demur_calibration.risk_coverage:risk_coverage_curve",
    "score": "demur.bulk.scoring:score",
    "selective_risk": "demur_calibration.risk_coverage:selective_risk",
    "simulate_scores": "demur_calibration.baselines.simulation:simulate_scores",
    "threshold_bounds": "demur_calibration.baselines.grid:threshold_bounds",
}

__all__ = sorted(_LAZY_IMPORTS)


def __dir__() -> list[str]:
    return sorted(_LAZY_IMPORTS)


def __getattr__(name: str) -> object:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'demur' has no attribute {name!r}")
    return pkgutil.resolve_name(_LAZY_IMPORTS[name])
