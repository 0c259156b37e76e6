"""The entry points of calibration: `calibrate_table` for a score table, `certify` for arrays."""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from numpy.typing import ArrayLike

from demur_calibration.attempt_log import Attempt, AttemptLog, record_attempts
from demur_calibration.certificate import Certificate, DeltaSpent
from demur_calibration.dataset import (
    CalibrationDataset,
    build_dataset,
    require_unit,
    resolve_array_groups,
)
from demur_calibration.diagnostics import InfeasibilityReport
from demur_calibration.label_scope import check_label_scope
from demur_calibration.metrics import METRICS
from demur_calibration.options import CalibrationOptions
from demur_calibration.overlap import DatasetSignature, load_bundled_data
from demur_calibration.policy import Policy
from demur_calibration.sample import Sample
from demur_calibration.search.method import METHOD_REVISION, Method
from demur_calibration.search.strictest_site import compute_site_probability
from demur_calibration.tables.column_mapping import ColumnMapping
from demur_calibration.tables.image_manifest import ScoringModel
from demur_calibration.tables.score_table import ScoreSource, ScoreTable, to_score_table
from demur_calibration.targets import PolicySpec
from demur_calibration.validation import resolve_array_labels, to_class_array
from demur_core.constants import ASSUMED_LABEL_COLUMN, DEFAULT_DELTA
from demur_core.errors import BadInput, NotCertifiable
from demur_core.score import DEFAULT_LABELS


def calibrate_table(
    table: ScoreTable,
    options: CalibrationOptions,
    model: ScoringModel | None = None,
    attempt_log: AttemptLog | None = None,
    labels: tuple[str, str] | None = None,
    demonstration_datasets: Iterable[DatasetSignature] = (),
) -> Certificate:
    """Certify every policy of `options`, or none.

    Args:
        table: The calibration data. The certificate is bound to the model that this table names.
        options: The targets, and the parameters of the calibration.
        model: Supplies the class names, and the training images to reject.
        attempt_log: Records this attempt, and supplies the earlier ones for the δ total.
        labels: The class names, negative first, if there is no `model`.
        demonstration_datasets: Data that overlaps one of these, the bundled certificate's data or
            a demonstration in `attempt_log` gives a demonstration certificate.

    Raises:
        NotCertifiable: The data does not support some policy's targets.
        BadInput: The table is invalid, or the unit of independence is not stated.
    """
    require_unit(table.source, options.group_by, options.unit)
    table = table.with_ood_check(table.ood_check)  # Raises if it names a check that is not given.
    dataset = build_dataset(
        table,
        options.kind,
        options.group_by,
        options.unit,
        options.subgroup,
        model,
        allow_partial_labels=True,
        site_column=options.strictest_site,
    )
    if options.strictest_site and dataset.data.withheld:
        raise BadInput(
            "the table's out-of-distribution check was fitted on these sites, so an unseen site is "
            "not exchangeable with them: score the images again without a certificate's check"
        )
    labels = (model.labels[0], model.labels[1]) if model else labels or DEFAULT_LABELS
    tiler = get_tiler(table)
    method, specs = Method.from_options(options), options.parse_policy_specs()
    _check_assumed_labels(table, specs.values())
    policies = {name: find_dataset_policy(dataset, spec, method) for name, spec in specs.items()}
    refused_name = next((name for name, policy in policies.items() if policy is None), None)
    update = {"demonstration": options.demonstration and refused_name is None}
    attempts = [
        build_attempt(dataset, spec, method).model_copy(update=update) for spec in specs.values()
    ]
    summary = record_attempts(attempts, dataset.signature, attempt_log)
    delta_spent = DeltaSpent(total=summary.total, attempts=summary.attempts)
    if refused_name is not None:
        report = InfeasibilityReport(
            dataset.sample,
            specs[refused_name],
            method,
            dataset.unit,
            labels,
            refused_name if len(policies) > 1 else None,
            delta_spent if attempt_log else None,
        )
        raise NotCertifiable(report)
    bundled_datasets = map(DatasetSignature.from_data, load_bundled_data().values())
    is_demonstration = (
        options.demonstration
        or summary.has_demonstration
        or any(map(dataset.signature.overlaps, chain(bundled_datasets, demonstration_datasets)))
    )
    ood_fields = {"ood_check_id": table.ood_check_id, "ood_check": table.ood_check}
    return Certificate.issue(
        **{name: value for name, value in ood_fields.items() if value},
        policies=policies,
        delta=method.delta,
        delta_spent=delta_spent,
        method=method.name,
        method_revision=METHOD_REVISION,
        seed=method.seed,
        kind=dataset.sample.kind.name,
        unit=dataset.unit,
        population=options.population,
        demonstration=is_demonstration,
        model=table.model,
        labels=labels,
        tiler=tiler,
        data=dataset.data,
    )


def calibrate_scores(
    scores: ScoreSource,
    targets: str | Iterable[str] = (),
    *,
    labels: tuple[str, str] | None = None,
    **options: Any,
) -> Certificate:
    """Certify targets on a score table, as `demur calibrate` does, but without an attempt log.

    Args:
        scores: A path, a data frame or a dict of columns.
        targets: Bounds such as `fnr<=0.02`, which together form the policy `default`.
        labels: The class names, negative first.
        **options: The command's options, such as `delta`, `policy`, `group_by`, `population`,
            `label_column` and `probability_column`.

    Raises:
        NotCertifiable: The data does not support the targets.
        BadInput: The table or an option is invalid, or the unit of independence is not stated.
    """
    table_columns = ColumnMapping.pop_from_options(options)
    validated_options = CalibrationOptions.from_options(target=targets, **options)
    table = to_score_table(scores, labels, table_columns)
    return calibrate_table(table, validated_options, labels=labels)


def find_dataset_policy(
    dataset: CalibrationDataset, spec: PolicySpec, method: Method
) -> Policy | None:
    """Return the policy that `method` finds, or None, with the counts that the labels support.

    Raises:
        BadInput: `spec` needs a label that `dataset` lacks, or `method` does not support it.
    """
    check_label_scope(dataset.data.label_scope, [spec])
    policy = method.find_policy(dataset.sample, spec, dataset.unit)
    if policy and dataset.data.label_scope != "all":
        return policy.without_confusion_counts()
    return policy


def get_tiler(table: ScoreTable) -> str | None:
    """Return the table's `tiler` value, if any. Raises BadInput if it has several."""
    tilers = table.source.get_optional_text("tiler").unique()
    if len(tilers) > 1:
        raise BadInput("the table mixes tiles of several tilers, which are different populations")
    return tilers[0] or None


def _check_assumed_labels(table: ScoreTable, specs: Collection[PolicySpec]) -> None:
    """Assuming a prediction wrong is conservative, except for a metric that uses class totals."""
    targets = [target for spec in specs for target in spec.targets]
    metrics = [spec.objective_metric for spec in specs] + [target.metric for target in targets]
    if METRICS["miss"] in metrics or any(target.prevalence for target in targets):
        is_assumed = table.source.get_optional_text(ASSUMED_LABEL_COLUMN) != ""
        hint = "`miss`, and any bound at a stated prevalence, needs every row's true label."
        table.source.raise_for_invalid_rows(ASSUMED_LABEL_COLUMN, is_assumed, hint)


def build_attempt(dataset: CalibrationDataset, spec: PolicySpec, method: Method) -> Attempt:
    """Return the attempt to certify `spec` on `dataset`."""
    request = _format_attempt_request(dataset, spec, method)
    key = hashlib.sha256(request.encode()).hexdigest()
    attempt = Attempt.from_data(key, method.delta, dataset.data)
    if site_count := len(dataset.sample.sites):
        return attempt.model_copy(update={"site_probability": compute_site_probability(site_count)})
    return attempt


def _format_attempt_request(dataset: CalibrationDataset, spec: PolicySpec, method: Method) -> str:
    """Stored keys are hashes of this text: any change makes a repeated request spend δ again."""
    targets = " and ".join(
        f"{target.metric.name}{'>=' if target.metric.higher_is_better else '<='}{target.level}"
        for target in spec.targets
    )
    if spec.objective_metric:
        targets = f"a bound on {spec.objective_metric.name} at {targets}"
    prevalences = ", ".join(
        f"Prevalence(low={prevalence.low}, high={prevalence.high})" if prevalence else "None"
        for prevalence in (target.prevalence for target in spec.targets)
    )
    # A later revision is another test of grouped data, so the same request spends δ again.
    is_revised = (
        method.name == "demur" and method.revision > 1 and dataset.sample.groups is not None
    )
    revision = f", revision={method.revision}" if is_revised else ""
    return (
        f"('{dataset.data.hash}', '{dataset.sample.kind.name}', '{targets}', [{prevalences}], "
        f"Method(name='{method.name}', delta={method.delta}, seed={method.seed}{revision}))"
    )


def certify(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    confidence: ArrayLike,
    targets: str | Iterable[str],
    delta: float = DEFAULT_DELTA,
    kind: str = "softmax",
    method: str = "demur",
    groups: ArrayLike | None = None,
    *,
    unit: str | None = None,
    subgroups: Mapping[str, ArrayLike] | None = None,
    sites: ArrayLike | None = None,
    prevalence: float | Sequence[float] | str | None = None,
    best: str | None = None,
    seed: int = 0,
    labels: Sequence[Any] | None = None,
    positive: object = None,
) -> Policy:
    """Find the thresholds with the highest coverage at which every target is certified.

    If the rows (or `groups`) are independent samples from a population, the probability that this
    returns a policy with any target false in that population is at most `delta`.

    Args:
        y_true: The true classes, as 0 and 1, or as the names that `labels` or `positive` states.
        y_pred: The predicted classes, in either form.
        confidence: The confidence in each predicted class. A non-finite one is never answered.
        targets: Bounds such as `fnr<=0.02`.
        delta: The maximum probability of a false policy.
        kind: The kind of confidence: `softmax`, `mc-dropout`, `margin` or `score`.
        method: `demur`, or one of the baselines `dichotomy`, `grid` and `hoeffding`.
        groups: Each row's patient id. The bounds are then on the average patient's rates.
            Default: a pandas index named `patient`.
        unit: `image` states that the rows are independent. This or `groups` is required if
            another pandas index may hold patient ids.
        subgroups: Columns, as `{"site": values}`, in each of whose values the targets must hold.
        sites: Each row's site. The policy is then a provisional one for an unseen site: with m
            sites, a target is false there with a probability of at most 1/(m + 1) + `delta`.
        prevalence: The fraction of positives, or a (low, high) range, at which they must hold.
        best: A metric whose tightest bound is to be found, given one target on coverage.
        seed: The seed of the method's random split.
        labels: The two classes, negative first. The policy's `accepts` then takes them too.
        positive: Instead of `labels`: the positive class. The other class in the data is negative.

    Raises:
        NotCertifiable: The data does not support the targets. It names the nearest targets that
            would pass, and the sample size needed.
        BadInput: An argument is invalid. It is a ValueError.
    """
    options = CalibrationOptions.from_options(
        target=targets,
        best=best,
        delta=delta,
        method=method,
        strictest_site=None if sites is None else "site",
        prevalence=prevalence,
        seed=seed,
    )
    groups = resolve_array_groups(groups, unit, y_true, y_pred, confidence)
    labels = resolve_array_labels(labels, positive, y_true, y_pred)
    y_true = to_class_array(y_true, "y_true", labels=labels)
    y_pred = to_class_array(y_pred, "y_pred", labels=labels)
    sample = Sample.from_arrays(y_true, y_pred, confidence, kind, groups, subgroups, sites)
    unit = "image" if groups is None else "patient"
    spec, search = options.parse_policy_specs()["default"], Method.from_options(options)
    policy = search.find_policy(sample, spec, unit)
    if policy is None:
        names = (str(labels[0]), str(labels[1])) if labels else DEFAULT_LABELS
        raise NotCertifiable(InfeasibilityReport(sample, spec, search, unit, names))
    return policy.with_labels(labels)
