"""CPU seconds that `demur.certify` takes, from ten thousand rows to ten million."""

import time
from typing import Any

import numpy as np

import demur
from demur_calibration.planning.populations import AssumedPopulation
from demur_calibration.stats import sequential_boundaries

POPULATION = AssumedPopulation(sensitivity=0.95, specificity=0.95, positive_share=0.3)
ROW_COUNTS = (10**4, 10**5, 10**6, 10**7)


def build_requests(row_count: int) -> dict[str, dict[str, Any]]:
    return {
        "fnr": {"targets": "fnr<=0.03"},
        "risk": {"targets": "risk<=0.03"},
        "fnr and fp": {"targets": "fnr<=0.03 fp<=0.02"},
        "ppv at a prevalence": {"targets": "ppv>=0.6", "prevalence": 0.05},
        "risk in 5 subgroups": {
            "targets": "risk<=0.04",
            "subgroups": {"site": np.arange(row_count) % 5},
        },
        "risk, 20 rows a patient": {"targets": "risk<=0.05", "groups": np.arange(row_count) // 20},
    }


def main() -> None:
    for row_count in ROW_COUNTS:
        sample = POPULATION.draw_sample(row_count, np.random.default_rng(0))
        for name, request in build_requests(row_count).items():
            sequential_boundaries.compute_success_boundary.cache_clear()
            certify, start = demur.certify, time.process_time()
            certify(sample.y_true, sample.y_pred, sample.confidence, kind="margin", **request)
            print(f"{row_count:>10,} {name:24} {time.process_time() - start:6.2f}", flush=True)


if __name__ == "__main__":
    main()
