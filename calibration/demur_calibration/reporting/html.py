"""A certificate and its score tables as one self-contained HTML page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import jinja2

from demur_calibration import evaluation_result
from demur_calibration.attempt_log import AttemptLog
from demur_calibration.certificate import Certificate, format_ood_check
from demur_calibration.dataset import CalibrationDataset, has_group_ids
from demur_calibration.evaluation import (
    DEFAULT_CONFIDENCE_LEVEL,
    evaluate,
    summarize_subgroups,
)
from demur_calibration.evaluation_data import (
    GroupingOptions,
    build_certificate_dataset,
    build_test_dataset,
)
from demur_calibration.evaluation_result import Evaluation, MetricSummary
from demur_calibration.metrics import METRICS, Metric
from demur_calibration.policy import Policy
from demur_calibration.reporting.figures import PolicyFigures
from demur_calibration.reporting.plots import CALIBRATION, TEST
from demur_calibration.reporting.text import describe_metric, format_metric_title
from demur_calibration.sample import Sample
from demur_calibration.search.method import METHOD_REVISION
from demur_calibration.tables.column_mapping import ColumnMapping
from demur_calibration.tables.image_manifest import ScoringModel
from demur_calibration.tables.score_table import ScoreSource, ScoreTable, to_score_table
from demur_calibration.target_text import describe_target, format_percent
from demur_calibration.verification import verify_policies
from demur_core.errors import BadInput

# The page needs nothing but its own styles and images. A server should send this as a header too.
CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("demur_calibration.reporting"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    "rounded": evaluation_result.format_rounded_percent,
    "count": "{:,}".format,
    "percent": format_percent,
    "ood_check": format_ood_check,
}


@dataclass(frozen=True)
class Section:
    """The page's content for one policy. The estimates are on the test data, if there is any."""

    policy: Policy
    overall: MetricSummary | None
    subgroups: dict[str, MetricSummary]
    figures: PolicyFigures | None


def render_report(
    certificate: Certificate,
    tables: Sequence[ScoreSource] = (),
    *,
    policy: str | None = None,
    subgroups: Sequence[str] = (),
    group_by: str | None = None,
    unit: str | None = None,
    max_group_size: int | None = None,
    trade_off: Sequence[str] | None = None,
    model: ScoringModel | None = None,
    attempt_log: AttemptLog | None = None,
    **column_options: str | None,
) -> str:
    """Return a certificate's report as HTML.

    Args:
        certificate: The certificate to describe.
        tables: Its calibration table, a held-out table, or both. With the first, the policies are
            recomputed. With neither, the page has no estimates and no charts.
        policy: The only policy to show. Default: all.
        subgroups: Further columns to give estimates for.
        group_by: As in `evaluate`, for the held-out table. So are `unit`, `max_group_size`,
            `model` and `attempt_log`.
        trade_off: The names of two metrics to plot against each other.
        **column_options: As in `read_score_table`, for each of `tables`.

    Raises:
        CheckFailed: The calibration table does not reproduce the policies.
        BadInput: A table or an option does not fit the certificate.
    """
    if model:  # A certificate made from a table alone has no class names.
        certificate = certificate.model_copy(update={"labels": tuple(model.labels)})
    names = [certificate.resolve_policy_name(policy)] if policy else list(certificate.policies)
    pair = _parse_metric_pair(trade_off) if trade_off else None
    grouping = GroupingOptions.from_options(
        group_by=group_by, unit=unit, max_group_size=max_group_size
    )
    columns = ColumnMapping.from_options(**column_options)
    calibration_dataset, tables_by_role = _split_tables(
        certificate,
        [to_score_table(table, certificate.labels, columns) for table in tables],
        group_by,
    )
    if subgroups and not tables_by_role:
        raise BadInput("estimates for subgroups need a table of scores")
    recomputed = bool(calibration_dataset) and certificate.method_revision <= METHOD_REVISION
    evaluation: Evaluation | None = None
    samples = {}
    if calibration_dataset:
        if recomputed:
            verify_policies(certificate, calibration_dataset)
        if subgroups and TEST not in tables_by_role:
            calibration_dataset = build_certificate_dataset(
                certificate,
                tables_by_role[CALIBRATION],
                calibration_dataset.data.group_column,
                subgroups,
            )
        samples[CALIBRATION] = calibration_dataset.sample
    if TEST in tables_by_role:
        test_table = tables_by_role[TEST]
        evaluation = evaluate(
            certificate,
            test_table,
            subgroups=subgroups,
            model=model,
            attempt_log=attempt_log,
            **dict(grouping),
        )
        samples[TEST] = build_test_dataset(certificate, test_table, grouping, subgroups).sample
    return _TEMPLATES.get_template("page.html").render(
        certificate=certificate,
        evaluation=evaluation,
        recomputed=recomputed,
        sections={name: _build_section(certificate, name, samples, pair) for name in names},
        source="held-out test data" if evaluation else "calibration data",
        level=DEFAULT_CONFIDENCE_LEVEL,
        metrics=METRICS,
        format_metric_title=format_metric_title,
        describe_metric=describe_metric,
        describe_target=describe_target,
        text=evaluation_result,
        content_security_policy=CONTENT_SECURITY_POLICY,
    )


def _parse_metric_pair(names: Sequence[str]) -> list[Metric]:
    pair = [METRICS[name.lower()] for name in names if name.lower() in METRICS]
    if len(names) != 2 or len(set(pair)) != 2:
        raise BadInput(f"a trade-off needs two different metrics among {', '.join(METRICS)}")
    return pair


def _split_tables(
    certificate: Certificate, tables: Sequence[ScoreTable], group_by: str | None
) -> tuple[CalibrationDataset | None, dict[str, ScoreTable]]:
    """Return the calibration dataset, if a table holds it, and the tables by their role."""
    calibration_dataset, tables_by_role = None, {}
    for table in tables:
        dataset = _match_calibration_dataset(certificate, table, group_by)
        calibration_dataset = dataset or calibration_dataset
        tables_by_role[CALIBRATION if dataset else TEST] = table
    if len(tables_by_role) < len(tables):
        raise BadInput(
            "a report takes at most the certificate's calibration table and one held-out table"
        )
    return calibration_dataset, tables_by_role


def _match_calibration_dataset(
    certificate: Certificate, table: ScoreTable, group_by: str | None
) -> CalibrationDataset | None:
    """Return the table's dataset if it is the certificate's calibration data."""
    column = certificate.data.group_column
    if column and not has_group_ids(table.source, column):
        column = group_by if group_by and group_by in table.source else None
    site_column = certificate.data.site_column
    if site_column and site_column not in table.source:
        return None
    dataset = build_certificate_dataset(certificate, table, column, site_column=site_column)
    return (
        replace(dataset, unit=certificate.unit)
        if dataset.data.hash == certificate.data.hash
        else None
    )


def _build_section(
    certificate: Certificate, name: str, samples: Mapping[str, Sample], pair: list[Metric] | None
) -> Section:
    policy = certificate.policies[name]
    if not samples:
        return Section(policy, None, {}, None)
    sample = list(samples.values())[-1]
    return Section(
        policy,
        MetricSummary.from_sample(sample, policy.thresholds, DEFAULT_CONFIDENCE_LEVEL),
        summarize_subgroups(sample, policy.thresholds, DEFAULT_CONFIDENCE_LEVEL),
        PolicyFigures.from_policy(
            policy, samples, certificate.labels, 1 - DEFAULT_CONFIDENCE_LEVEL, pair
        ),
    )
