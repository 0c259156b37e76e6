"""The scenarios of the serving benchmarks: a model, its reduced-precision version, and tiles."""

import random
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image

from demur_calibration.certificate import Certificate
from demur_scoring.export.exporter import save_model
from demur_scoring.export.quantization import quantize_model
from demur_scoring.images.files import try_decode_file
from demur_scoring.images.scan import scan_image_files
from demur_scoring.model.artifact import BUNDLED_MODEL_DIRECTORY, Model
from demur_scoring.model.config import Architecture
from demur_scoring.networks.classifier import Classifier, build_network

NETWORKS = {
    "small-cnn-150": ("small-cnn", 150),
    "small-cnn-512": ("small-cnn", 512),
    "resnet18-150": ("resnet18", 150),
    "resnet50-224": ("torchvision/resnet50", 224),
    "vit-b-224": ("timm/vit_base_patch16_224", 224),
}
CPU_SCENARIOS = ["small-cnn-150", "small-cnn-512", "resnet18-150", "bundled"]
GPU_SCENARIOS = ["small-cnn-150", "resnet50-224", "vit-b-224"]
_TILE_COUNT = 400
_RANGE_ESTIMATION_TILE_COUNT = 16


@dataclass(frozen=True)
class Scenario:
    model: Model
    int8_model: Model
    tile_list: Path


def prepare_scenario(
    name: str, data_directory: Path, formats: list[str], directory: Path
) -> Scenario:
    """Write a scenario's files. `name` is in CPU_SCENARIOS, or is a certified model's directory."""
    if name in NETWORKS:
        model = _create_untrained_model(*NETWORKS[name], directory / "model")
    else:
        model = Model.load(BUNDLED_MODEL_DIRECTORY if name == "bundled" else name)
    tiles = _select_accepted_tiles(
        model, _write_tiles(data_directory, model.preprocessing.size_px, formats, directory)
    )
    int8_model = quantize_model(
        model, scan_image_files(tiles[:_RANGE_ESTIMATION_TILE_COUNT]), directory / "int8"
    )
    return Scenario(
        model, _add_placeholder_certificate(int8_model), _write_tile_list(tiles, directory)
    )


def prepare_fp16_scenario(name: str, data_directory: Path, directory: Path) -> tuple[Model, Path]:
    """Return the fp16 model of one of GPU_SCENARIOS, and the list of its PNG and JPEG tiles."""
    architecture, size_px = NETWORKS[name]
    model = _create_untrained_model(architecture, size_px, directory / "model", "fp16", "cuda")
    tiles = _select_accepted_tiles(
        model, _write_tiles(data_directory, size_px, ["png", "jpeg"], directory)
    )
    return model, _write_tile_list(tiles, directory)


def _write_tile_list(tiles: list[Path], directory: Path) -> Path:
    tile_list = directory / "tiles.txt"
    tile_list.write_text("".join(f"{path}\n" for path in tiles))
    return tile_list


def _select_accepted_tiles(model: Model, tiles: list[Path]) -> list[Path]:
    """A tile that an input check rejects skips inference, and would inflate demur's throughput."""
    checks = model.config.input_checks
    accepted = [
        tile for tile in tiles if not checks.get_rejection_reason(try_decode_file(tile).pixels)
    ]
    if len(accepted) < len(tiles) / 2:
        raise ValueError("the model's input checks reject most of the tiles")
    return accepted


def _create_untrained_model(
    architecture: str, size_px: int, directory: Path, precision: str = "fp32", device: str = "cpu"
) -> Model:
    """Random weights have the latency of trained ones. The pixel checks are the bundled model's."""
    bundled = Model.load(BUNDLED_MODEL_DIRECTORY)
    preprocessing = bundled.preprocessing.model_copy(update={"size_px": size_px, "native_px": None})
    changes = {"architecture": Architecture(name=architecture), "preprocessing": preprocessing}
    config = bundled.config.model_copy(
        update=changes | {"confidence": "softmax", "precision": precision, "ood_check": None}
    )
    torch.manual_seed(0)
    network = build_network(config.architecture, size_px)
    classifier = Classifier(network, "softmax", preprocessing.mean, preprocessing.std)
    return _add_placeholder_certificate(save_model(classifier, config, directory, device=device))


def _add_placeholder_certificate(model: Model) -> Model:
    template = Certificate.load(BUNDLED_MODEL_DIRECTORY / "certificate.json")
    fields = {name: value for name, value in template if name not in ("format", "id")}
    fields |= {"model": model.fingerprint, "population": "none: a placeholder for benchmarks"}
    check = model.config.ood_check
    fields["ood_check_id"] = check.id if check else None
    if check is None:
        fields["data"] = template.data.model_copy(update={"drift_reference": None})
    Certificate.issue(**fields).save(model.directory / "certificate.json")
    return model


def _write_tiles(
    data_directory: Path, size_px: int, formats: list[str], directory: Path
) -> list[Path]:
    """Write distinct tiles of `size_px`. A larger tile repeats its source, to stay in focus."""
    manifest = data_directory / "kather-2016" / "labelled.csv"
    sources = [
        manifest.parent / line.split(",")[0] for line in manifest.read_text().splitlines()[1:]
    ]
    paths = []
    for index, source in enumerate(random.Random(0).sample(sources, _TILE_COUNT)):
        tile = Image.new("RGB", (size_px, size_px))
        with Image.open(source) as source_image:
            for top in range(0, size_px, source_image.height):
                for left in range(0, size_px, source_image.width):
                    tile.paste(source_image, (left, top))
        paths.append(directory / f"{index}.{formats[index % len(formats)]}")
        tile.save(paths[-1], quality=90)
    return paths
