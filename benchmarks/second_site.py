"""The steps of docs/second-site.md on the PANDA slides, with the error rates on the other slides.

    python benchmarks/second_site.py TABLE

TABLE has the columns `id,site,isup_grade,predicted_grade`. Grade 0 is benign.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from scipy.special import expit

from demur_calibration.attempt_log import FileAttemptLog
from demur_calibration.metrics import METRICS
from demur_calibration.options import CalibrationOptions
from demur_calibration.policy import Policy
from demur_calibration.sample import Sample
from demur_calibration.site_design import SiteDesign
from demur_core.errors import NotCertifiable
from demur_service.pipelines.site_directory import WORKLIST_FILE, SiteDirectory
from demur_service.pipelines.site_sample import sample_score_table

TARGET_SETS = (["fnr<=0.03", "fpr<=0.05"], ["ppv>=0.97"], ["npv>=0.9"])
UNIT_COUNT = 1500


def certify_site(
    slides: pl.DataFrame, targets: list[str]
) -> tuple[Policy | None, int, pl.DataFrame]:
    """Return the policy or None, the number of labels, and the slides that were not sampled."""
    options = CalibrationOptions.from_options(target=targets, delta=0.05, unit="image", seed=0)
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        slides.select("id", "probability").write_csv(root / "slides.csv")
        design = SiteDesign.create(options, UNIT_COUNT)
        sample = sample_score_table(root / "slides.csv", design, None, None)
        directory = SiteDirectory.create(root / "sample", sample, None, None, None)
        worklist = pl.read_csv(directory.path / WORKLIST_FILE, infer_schema=False).drop("label")
        worklist.join(slides.select("id", "label"), "id").write_csv(directory.path / WORKLIST_FILE)
        try:
            policy = directory.calibrate(FileAttemptLog(root / "attempts.jsonl")).policy()
        except NotCertifiable:
            policy = None
    sampled_ids = sample.table.source.get_text("id").to_list()
    return policy, worklist.height, slides.filter(~pl.col("id").is_in(sampled_ids))


def format_rates(policy: Policy, slides: pl.DataFrame) -> str:
    probability = slides["probability"].to_numpy()
    confidence = np.maximum(probability, 1 - probability)
    sample = Sample.from_arrays(slides["label"].to_numpy(), probability > 0.5, confidence)
    counts = sample.count_cells(policy.thresholds.negative, policy.thresholds.positive)
    names = [*policy.bounds, "coverage"]
    return ", ".join(f"{name} {METRICS[name].compute_rate(counts):.1%}" for name in names)


def main(path: Path) -> None:
    slides = pl.read_csv(path, schema_overrides={"id": pl.String})
    slides = slides.with_columns(
        label=(pl.col("isup_grade") > 0).cast(pl.Int64),
        probability=expit(slides["predicted_grade"].to_numpy() - 0.5),
    )
    print("| Site | Targets | Labels | On its other slides | At the other site |")
    print("| --- | --- | --- | --- | --- |")
    for site in slides["site"].unique().sort():
        for targets in TARGET_SETS:
            policy, label_count, unsampled = certify_site(slides.filter(site=site), targets)
            populations = (unsampled, slides.filter(pl.col("site") != site))
            rates = [format_rates(policy, each) if policy else "Refused" for each in populations]
            print(f"| {site} | {', '.join(targets)} | {label_count:,} | {' | '.join(rates)} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
