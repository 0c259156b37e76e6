"""The search for an unseen site: the strictest site's threshold (Theorem 6, docs/guarantees.md)."""

from collections.abc import Callable
from decimal import ROUND_CEILING, Decimal

from demur_calibration.sample import Sample
from demur_calibration.search.constraints import meets_min_class_coverage
from demur_calibration.thresholds import Thresholds
from demur_core.errors import BadInput

MIN_SITE_COUNT = 2
_PROBABILITY_STEP = Decimal("0.0001")


def search_thresholds(
    sample: Sample, search_site: Callable[[Sample], Thresholds | None]
) -> Thresholds | None:
    """Return the highest thresholds of any site of `sample`, or None if any site has none.

    Args:
        sample: The calibration data, with `sites`.
        search_site: Certifies monotone targets on one site's rows, with the whole δ.

    Raises:
        BadInput: `sample` has fewer than `MIN_SITE_COUNT` sites.
    """
    if len(sample.sites) < MIN_SITE_COUNT:
        raise BadInput(
            f"a certificate for an unseen site needs at least {MIN_SITE_COUNT} sites, "
            f"but the data has only {', '.join(sample.sites)}"
        )
    pairs = []
    for mask in sample.sites.values():
        if not mask.any() or not (thresholds := search_site(sample.select_rows(mask))):
            return None
        pairs.append((thresholds.negative, thresholds.positive))
    negative, positive = map(max, zip(*pairs, strict=True))
    if not meets_min_class_coverage(sample, negative, positive):
        return None
    return Thresholds(negative=negative, positive=positive)


def compute_site_probability(site_count: int) -> float:
    """Return 1 / (`site_count` + 1), rounded up: the probability of an unseen site being worst."""
    return float((1 / Decimal(site_count + 1)).quantize(_PROBABILITY_STEP, ROUND_CEILING))
