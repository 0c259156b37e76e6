"""Model selection for the bundled model, by cross-validation within its training split.

python benchmarks/cross_validation.py DATA/kather-2016 --cache /tmp/folds

No calibration or test tile is read. All experiments take about half an hour on one core.
"""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import torch
from numpy.typing import NDArray

import demur
from demur_calibration.tables.image_manifest import read_labelled_images
from demur_core.score import ConfidenceKindName
from demur_scoring.images.scan import scan_image_files
from demur_scoring.model.config import Architecture
from demur_scoring.networks.classifier import Classifier
from demur_scoring.outputs import EngineOutputs
from demur_scoring.postprocessing import score_outputs
from demur_scoring.training.confidence_heads import fit_confidence_head
from demur_scoring.training.config import TrainingConfig
from demur_scoring.training.dataset import (
    SPLIT_FRACTIONS,
    TrainingData,
    load_training_data,
    split_rows,
)
from demur_scoring.training.train import create_classifier
from demur_scoring.training.trainer import Trainer

FOLD_COUNT = 3
RESAMPLE_COUNT = 100
TARGETS = [(0.08, 0.02), (0.08, 0.015), (0.08, 0.01), (0.06, 0.02), (0.06, 0.015), (0.05, 0.02)]


@dataclass(frozen=True)
class Experiment:
    cut_after: str
    epoch_count: int
    uses_dropout: bool = False

    def __str__(self) -> str:
        return f"{self.cut_after}-{self.epoch_count}{'-dropout' if self.uses_dropout else ''}"

    @property
    def config(self) -> TrainingConfig:
        return TrainingConfig(
            architecture=Architecture(name="timm/resnet18.a1_in1k", cut_after=self.cut_after),
            pretrained=True,
            confidence="mc-dropout" if self.uses_dropout else "softmax",
            epochs=self.epoch_count,
            learning_rate=1e-3,
            schedule="cosine",
            augment=True,
            bf16=True,
        )

    @property
    def kinds(self) -> list[ConfidenceKindName]:
        return ["softmax", "mc-dropout"] if self.uses_dropout else ["softmax", "score", "margin"]


class Predictions(NamedTuple):
    y_true: NDArray[np.int64]
    y_pred: NDArray[np.int64]
    confidence: NDArray[np.float64]


EXPERIMENTS = [
    Experiment("layer2", 6),
    Experiment("layer3", 6),
    Experiment("layer3", 6, uses_dropout=True),
]


def split_folds(data: TrainingData) -> list[NDArray[np.intp]]:
    return split_rows(np.arange(len(data.dataset.rows)), [1 / FOLD_COUNT] * FOLD_COUNT, seed=1)


def compute_fold_outputs(
    data: TrainingData, experiment: Experiment, fold_index: int, cache_directory: Path
) -> dict[ConfidenceKindName, torch.Tensor]:
    """Train without one fold, and return each confidence function's outputs on that fold."""
    dataset, config = data.dataset, experiment.config
    held_out = split_folds(data)[fold_index]
    training_set = dataset.select_subset(np.setdiff1d(np.arange(len(dataset.rows)), held_out))
    trained = create_classifier(data, config)
    weights_path = cache_directory / f"{experiment}-{fold_index}.pt"
    if not weights_path.exists():
        trainer = Trainer(trained, training_set, config)
        for _ in range(config.epochs):
            trainer.run_epoch()
        torch.save(trained.state_dict(), weights_path)
    trained.load_state_dict(torch.load(weights_path, weights_only=True))
    features = dataset.select_subset(held_out).extract_features(trained, config.batch_size)
    outputs = {}
    for kind in experiment.kinds:
        network = copy.deepcopy(trained.network)
        classifier = Classifier(network, kind, trained.mean.tolist(), trained.std.tolist())
        head_config = config.model_copy(update={"confidence": kind})
        fit_confidence_head(classifier, training_set, head_config)
        outputs[kind] = classifier.forward_head(features).detach()
    return outputs


def predict_out_of_fold(
    data: TrainingData, experiment: Experiment, cache_directory: Path
) -> dict[ConfidenceKindName, Predictions]:
    outputs_path = cache_directory / f"{experiment}-outputs.pt"
    if not outputs_path.exists():
        fold_outputs = [
            compute_fold_outputs(data, experiment, fold_index, cache_directory)
            for fold_index in range(FOLD_COUNT)
        ]
        torch.save(fold_outputs, outputs_path)
    fold_outputs = torch.load(outputs_path, weights_only=True)
    y_true = data.dataset.labels[np.concatenate(split_folds(data))]
    predictions = {}
    for kind in experiment.kinds:
        rows = torch.cat([outputs[kind] for outputs in fold_outputs]).numpy()
        scores = score_outputs(kind, EngineOutputs.from_array(kind, rows))
        y_pred = np.array([score.y_pred for score in scores])
        confidence = np.array([score.confidence for score in scores])
        predictions[kind] = Predictions(y_true, y_pred, confidence)
    return predictions


def print_ranking_metrics(name: str, predictions: Predictions) -> None:
    y_true, y_pred, confidence = predictions
    error_counts = np.cumsum((y_true != y_pred)[np.argsort(-confidence, kind="stable")])
    aurc = np.mean(error_counts / np.arange(1, len(error_counts) + 1))
    false_negative_count = np.sum(y_true > y_pred)
    false_positive_count = error_counts[-1] - false_negative_count
    accepted_error_count = error_counts[round(0.95 * len(error_counts)) - 1]
    print(
        f"| {name} | {false_negative_count} | {false_positive_count} | {accepted_error_count} | "
        f"{1e4 * aurc:.1f} |",
        flush=True,
    )


def print_simulation(kind: ConfidenceKindName, predictions: Predictions, sample_size: int) -> None:
    """Certify on resamples of `predictions`, and evaluate on `predictions` as the population."""
    y_true, y_pred, confidence = predictions
    resamples = np.random.default_rng(0).integers(len(y_true), size=(RESAMPLE_COUNT, sample_size))
    print("| Targets | Certified | Median coverage | Median accuracy | 90% and 98.5% both met |")
    for fnr, fpr in TARGETS:
        targets = [f"fnr<={fnr}", f"fpr<={fpr}"]
        results = []
        for rows in resamples:
            try:
                policy = demur.certify(
                    y_true[rows], y_pred[rows], confidence[rows], targets, kind=kind
                )
            except demur.NotCertifiable:
                continue
            is_accepted = policy.accepts(y_pred, confidence)
            results.append((is_accepted.mean(), np.mean((y_true == y_pred)[is_accepted])))
        coverage, accuracy = np.reshape(results, (-1, 2)).T
        success_rate = np.sum((coverage >= 0.9) & (accuracy >= 0.985)) / RESAMPLE_COUNT
        print(
            f"| {', '.join(targets)} | {len(results) / RESAMPLE_COUNT:.0%} | "
            f"{np.median(coverage):.1%} | {np.median(accuracy):.1%} | {success_rate:.0%} |",
            flush=True,
        )


@click.command(help=__doc__)
@click.argument("dataset_directory", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--cache",
    "cache_directory",
    type=click.Path(path_type=Path),
    required=True,
    help="A directory for the weights and outputs of each fold.",
)
@click.option("--only", "names", multiple=True, type=click.Choice(list(map(str, EXPERIMENTS))))
@click.option("--simulate", is_flag=True, help="Also certify resamples at several targets.")
def main(
    dataset_directory: Path, cache_directory: Path, names: tuple[str, ...], simulate: bool
) -> None:
    torch.set_num_threads(1)
    cache_directory.mkdir(parents=True, exist_ok=True)
    images = read_labelled_images(dataset_directory / "labelled.csv", ("non-tumor", "tumor"))
    training_rows, calibration_rows, _ = split_rows(
        np.arange(len(images.paths)), list(SPLIT_FRACTIONS.values()), 0
    )
    files = scan_image_files([images.paths[row] for row in training_rows])
    y_true = images.y_true[training_rows]
    data = load_training_data(files, y_true, training_rows, TrainingConfig(), cache_directory)
    print("| Experiment | Confidence | FN | FP | Errors at 95% coverage | AURC × 10⁴ |")
    for experiment in EXPERIMENTS:
        if names and str(experiment) not in names:
            continue
        for kind, predictions in predict_out_of_fold(data, experiment, cache_directory).items():
            print_ranking_metrics(f"{experiment} | {kind}", predictions)
            if simulate:
                print_simulation(kind, predictions, len(calibration_rows))


if __name__ == "__main__":
    main()
