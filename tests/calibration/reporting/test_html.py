"""The HTML report."""

import base64
import re
from xml.etree import ElementTree

import numpy as np
import pytest

from demur_calibration.metrics import METRICS
from demur_calibration.policy import Bound
from demur_calibration.reporting.curves import ThresholdSweep, build_threshold_sweep
from demur_calibration.reporting.html import render_report
from demur_calibration.sample import Sample
from demur_calibration.thresholds import Thresholds
from demur_core.errors import BadInput, CheckFailed
from tests.support.score_tables import calibrate_for_targets, sample_score_table

MARKUP = "<script>alert(1)</script>"
TABLE = sample_score_table(0)


@pytest.fixture(scope="module")
def certificate():
    issued = calibrate_for_targets(
        TABLE, "fnr<=6%", "fpr<=5.25%", population=MARKUP, demonstration=True
    )
    return issued.model_copy(update={"labels": (f'"{MARKUP}', "$\\frac$ {0} 腫瘍")})


def parse_charts(page):
    sources = re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', page)
    return [ElementTree.fromstring(base64.b64decode(source)) for source in sources]


def test_report_is_self_contained_and_escapes_user_text(certificate):
    held_out = sample_score_table(1, error=1, site=[MARKUP, "b"])
    page = render_report(certificate, [held_out, TABLE], subgroups=["site"], unit="image")
    assert len(parse_charts(page)) == 10 + 1 + 3
    assert "<script" not in page
    assert "site=&lt;script&gt;" in page
    assert set(re.findall(r'(?:src|href)="(.{5})', page)) == {"data:"}
    for expected in [
        "at most 5.25%",
        "Demonstration",
        "Held-out data contradicts",
        "does not cover",
    ]:
        assert expected in page


def test_report_without_tables_shows_guarantee_and_counts(certificate):
    page = render_report(certificate)
    assert f"{certificate.policy().counts.fn} wrong" in page
    assert not parse_charts(page)
    assert "held-out" not in page.lower()


def test_calibration_data_is_not_labelled_as_test_data():
    table = sample_score_table(0, patient=np.arange(600), site=["a", "b"])
    certificate = calibrate_for_targets(table, "ppv>=0.6", "coverage>=0.3", prevalence="30%..50%")
    page = render_report(certificate, [table], subgroups=["site"])
    assert "held-out" not in page.lower()
    for expected in ["optimistically biased", "average patient", "prevalence of 30%", "site=b"]:
        assert expected in page


def test_report_renders_with_one_test_row(certificate):
    assert len(parse_charts(render_report(certificate, [sample_score_table(1, row_count=1)]))) == 13


@pytest.mark.parametrize(
    ("tables", "options", "message"),
    [
        ([sample_score_table(1), sample_score_table(2)], {}, "at most"),
        ([], {"subgroups": ["site"]}, "need a table"),
        ([], {"policy": "other"}, "policies"),
        ([], {"trade_off": ["fnr", "auc"]}, "two different metrics"),
    ],
)
def test_invalid_arguments_are_rejected(certificate, tables, options, message):
    with pytest.raises(BadInput, match=message):
        render_report(certificate, tables, **options)


@pytest.mark.parametrize("negative", [-np.inf, 0.8, 1.0])
def test_sweep_includes_policy_and_ends_at_full_coverage(negative):
    sample = Sample.from_arrays(TABLE.y_true, TABLE.y_pred, TABLE.confidence.round(2))
    policy = Thresholds(negative=negative, positive=0.905)
    path = build_threshold_sweep(policy, sample)
    curve = ThresholdSweep.from_sample(sample, path).compute_curve(METRICS["risk"], 0.05)
    assert np.all(np.diff(curve.coverage) >= 0)
    assert curve.coverage[-1] == 1
    assert curve.value[path.index(policy)] == METRICS["risk"].compute_rate(
        sample.count_cells(negative, 0.905)
    )


def test_report_fails_if_calibration_data_does_not_reproduce_bound(certificate):
    edited = certificate.policy().model_copy(update={"bounds": {"fnr": Bound(at_most=0.001)}})
    tampered = certificate.model_copy(update={"policies": {"default": edited}})
    with pytest.raises(CheckFailed, match="do not prove"):
        render_report(tampered, [TABLE])
    assert "No: this page shows what the certificate says" in render_report(tampered)
