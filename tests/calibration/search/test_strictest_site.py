"""The provisional policy for an unseen site: its validity over sites, and the targets it takes."""

import numpy as np
import pytest
from scipy import stats

import demur
from tests.support.populations import count_false_trials, try_certify

SITE_COUNT, UNITS_PER_SITE, TRIAL_COUNT = 4, 600, 80
DELTA, TOLERANCE = 0.05, 0.1
MAX_FALSE_COUNT = stats.binom.ppf(0.995, TRIAL_COUNT, 1 / (SITE_COUNT + 1) + DELTA)


def draw_sites(rng, site_means, units_per_site=UNITS_PER_SITE):
    """The margin of a positive is normal around its site's mean, and that of a negative at -2."""
    sites = np.repeat(np.arange(len(site_means)), units_per_site)
    y_true = rng.random(len(sites)) < 0.8
    margin = np.where(y_true, np.asarray(site_means)[sites], -2) + rng.normal(size=len(sites))
    return (y_true, margin > 0, abs(margin)), sites


def count_false_at_unseen_site(is_pooled, by_patient):
    def run_trial(rng):
        # Most sites are poor and a few are excellent, so the pooled rate flatters a typical site.
        *site_means, unseen_mean = 0.3 + 2 * rng.random(SITE_COUNT + 1) ** 3
        arrays, sites = draw_sites(rng, site_means)
        options = {"targets": f"fnr<={TOLERANCE}", "delta": DELTA}
        options |= {} if is_pooled else {"sites": sites}
        options |= {"groups": np.arange(len(sites))} if by_patient else {}
        policy = try_certify(*arrays, **options)
        missed = stats.norm.cdf(-max(policy.thresholds.negative, 0) - unseen_mean)
        return missed / (missed + stats.norm.cdf(unseen_mean)) > TOLERANCE

    return count_false_trials(run_trial, TRIAL_COUNT)


@pytest.mark.parametrize("by_patient", [False, True])
def test_false_rate_at_unseen_site_is_within_stated_probability(by_patient):
    assert 0 < count_false_at_unseen_site(False, by_patient) <= MAX_FALSE_COUNT


@pytest.mark.parametrize("by_patient", [False, True])
def test_simulation_detects_pooled_calibration(by_patient):
    assert count_false_at_unseen_site(True, by_patient) > MAX_FALSE_COUNT


@pytest.mark.parametrize("by_patient", [False, True])
@pytest.mark.parametrize("targets", ["fnr<=0.1", "miss<=0.05 sensitivity>=0.9", "fpr<=0.015"])
def test_thresholds_are_those_of_the_strictest_site(targets, by_patient):
    arrays, sites = draw_sites(np.random.default_rng(0), [1.5, 0.8, 2], units_per_site=3000)

    def certify_rows(rows, **options):
        groups = np.flatnonzero(rows) // 2 if by_patient else None
        return try_certify(
            *(array[rows] for array in arrays), targets=targets, groups=groups, **options
        )

    policy = certify_rows(sites >= 0, sites=sites)
    own = [certify_rows(sites == site).thresholds for site in range(3)]
    assert policy.thresholds.negative == max(each.negative for each in own)
    assert policy.thresholds.positive == max(each.positive for each in own)
    assert (policy.delta, policy.provisional.site_count) == (0.45, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": "fnr<=0.1 fpr<=0.1"}, "cannot cover fpr<=0.1 and fnr<=0.1"),
        ({"targets": "risk<=0.1"}, "only on fnr/sensitivity/miss, or only on fpr/specificity"),
        ({"targets": "ppv>=0.9"}, "cannot cover"),
        ({"targets": "fnr<=0.1 coverage>=0.5"}, "cannot cover"),
        ({"targets": "coverage>=0.5", "best": "fnr"}, "cannot cover"),
        ({"method": "grid"}, "needs the method demur"),
        ({"subgroups": {"scanner": np.arange(200) % 2}}, "takes no subgroups"),
        ({"sites": ["north"] * 200}, "at least 2 sites, but the data has only site=north"),
    ],
)
def test_request_without_a_proof_is_refused(options, message):
    arrays, sites = draw_sites(np.random.default_rng(0), [2, 2], units_per_site=100)
    with pytest.raises(demur.BadInput, match=message):
        try_certify(*arrays, **{"targets": "fnr<=0.1", "sites": sites, **options})


def test_refusal_names_the_site_that_is_too_small():
    arrays, _ = draw_sites(np.random.default_rng(0), [3], units_per_site=600)
    sites = np.where(np.arange(600) < 40, "south", "north")
    with pytest.raises(
        demur.NotCertifiable, match=r"needs 104 of them; site=south has 3\d\."
    ) as error:
        demur.certify(*arrays, "fnr<=0.05", kind="margin", sites=sites)
    assert "site=north" not in str(error.value)
