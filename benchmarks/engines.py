"""Milliseconds per image on one core: eager torch and demur's engine, with the same weights.

python benchmarks/engines.py DATA/kather-2016

Also times MC dropout against one torch forward pass for each mask.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
import torch

from demur_core.score import ConfidenceKindName
from demur_scoring.engines.factory import create_engine
from demur_scoring.export.exporter import save_model
from demur_scoring.export.quantization import quantize_model
from demur_scoring.images.preprocessing import Preprocessing
from demur_scoring.images.scan import scan_image_files
from demur_scoring.input_checks.checks import InputChecks
from demur_scoring.model.artifact import Model
from demur_scoring.model.config import Architecture, ModelConfig
from demur_scoring.model.reference_check import make_reference_input
from demur_scoring.networks.classifier import Classifier, build_network, load_classifier
from demur_scoring.outputs import MC_PASS_COUNT
from demur_scoring.postprocessing import score_outputs

NETWORKS = [
    (Architecture(name="small-cnn"), 150),
    (Architecture(name="small-cnn"), 512),
    (Architecture(name="resnet18", cut_after="layer2"), 150),
    (Architecture(name="resnet18"), 150),
]


def create_untrained_model(
    architecture: Architecture, size_px: int, kind: ConfidenceKindName, output_directory: Path
) -> Model:
    preprocessing = Preprocessing(size_px=size_px, mean=(0.5,) * 3, std=(0.25,) * 3, native_px=150)
    config = ModelConfig(
        architecture=architecture,
        labels=("non-tumor", "tumor"),
        preprocessing=preprocessing,
        input_checks=InputChecks.create_default(),
        confidence=kind,
    )
    network = build_network(architecture, size_px)
    classifier = Classifier(network, kind, preprocessing.mean, preprocessing.std)
    return save_model(classifier, config, output_directory)


def measure_median_ms(function: Callable[[], object], repeat_count: int = 30) -> float:
    durations_s = []
    for _ in range(repeat_count):
        started_at = time.perf_counter()
        function()
        durations_s.append(time.perf_counter() - started_at)
    return 1000 * float(np.median(durations_s))


def measure_engine_ms(model: Model) -> float:
    engine = create_engine(model, "cpu", thread_count=1)
    pixels = make_reference_input(model.preprocessing.input_format, 3)
    return measure_median_ms(lambda: score_outputs(model.kind, engine.infer(pixels)))


@torch.inference_mode()
def measure_torch_ms(model: Model, pass_count: int = 1) -> float:
    """Time `pass_count` forward passes alone: a lower bound for a naive MC dropout loop."""
    classifier = load_classifier(model)
    pixels = torch.from_numpy(make_reference_input(model.preprocessing.input_format, 3))
    repeat_count = max(3, 30 // pass_count)
    return measure_median_ms(lambda: [classifier(pixels) for _ in range(pass_count)], repeat_count)


@click.command(help=__doc__)
@click.argument("dataset_directory", type=click.Path(exists=True, path_type=Path))
def main(dataset_directory: Path) -> None:
    torch.set_num_threads(1)
    tumor_tiles = sorted((dataset_directory / "tiles" / "tumor").iterdir())
    range_estimation_files = scan_image_files(tumor_tiles[:8])
    print("| Network | torch | demur | int8 | MC dropout | MC dropout in torch |")
    for architecture, size_px in NETWORKS:
        with tempfile.TemporaryDirectory() as directory:
            model, dropout_model = (
                create_untrained_model(architecture, size_px, kind, Path(directory, kind))
                for kind in ("softmax", "mc-dropout")
            )
            int8_model = quantize_model(model, range_estimation_files, Path(directory, "int8"))
        durations_ms = [
            measure_torch_ms(model),
            *map(measure_engine_ms, (model, int8_model, dropout_model)),
            measure_torch_ms(model, MC_PASS_COUNT + 1),
        ]
        name = f"{architecture.name} {architecture.cut_after or ''} {size_px} px"
        cells = " | ".join(f"{duration_ms:.2f}" for duration_ms in durations_ms)
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
