"""Loading and fingerprinting a model directory."""

import hashlib
import json
from dataclasses import dataclass, field
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import JsonValue, TypeAdapter

from demur_core.errors import ModelError, translate_validation_error
from demur_core.score import ConfidenceKindName
from demur_scoring.images.preprocessing import Preprocessing
from demur_scoring.model.config import ModelConfig
from demur_scoring.model.graph_validation import validate_stored_graph
from demur_scoring.model.reference_check import ReferenceOutputs
from demur_scoring.model.weights import Weights, WeightsMapping, hash_weights, read_weights

# `models_weights` is a sibling of the `demur` package, in a checkout and in a wheel. It is found by
# path, so that a user's own module of that name cannot shadow it.
BUNDLED_MODEL_DIRECTORY = Path(str(files("demur"))).parent / "models_weights" / "kather-2016"

CONFIG_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"
GRAPH_FILE = "graph.onnx"
TRAINING_HASHES_FILE = "training_hashes.txt"
CERTIFICATE_FILE = "certificate.json"

# For the files that are read into memory whole.
_MAX_UNMAPPED_FILE_MIB = 400


@dataclass(frozen=True, eq=False)
class Model:
    """A model directory in memory.

    Engines are built from the bytes that `fingerprint` hashes, and never read `directory` again.
    The weights of a large model are views of `mapping`, which detects a change to their file.
    """

    directory: Path
    fingerprint: str
    config: ModelConfig = field(repr=False)
    reference: ReferenceOutputs = field(repr=False)
    weights: Weights = field(repr=False)
    graph: bytes = field(repr=False)
    mapping: WeightsMapping | None = field(default=None, repr=False)

    @classmethod
    def load(cls, directory: Path | str) -> Model:
        """Read the model in `directory`.

        Raises:
            ModelError: A file is missing or invalid.
        """
        directory = Path(directory)
        with translate_validation_error(CONFIG_FILE):
            stored_config = TypeAdapter(dict[str, JsonValue]).validate_json(
                _read_model_file(directory, CONFIG_FILE)
            )
            stored_reference = stored_config.pop("reference", None)
            if stored_config.get("format") != 1:
                raise ModelError(f"{CONFIG_FILE} is not in format 1, which this release reads")
            config = ModelConfig.model_validate(stored_config)
        with translate_validation_error(f"reference in {CONFIG_FILE}"):
            reference = ReferenceOutputs.model_validate(stored_reference)
        weights, mapping = read_weights(_find_model_file(directory, WEIGHTS_FILE))
        graph = _read_model_file(directory, GRAPH_FILE)
        validate_stored_graph(graph, GRAPH_FILE)
        fingerprint = _compute_fingerprint(stored_config, hash_weights(weights, mapping), graph)
        return cls(directory, fingerprint, config, reference, weights, graph, mapping)

    @property
    def is_large(self) -> bool:
        """Whether its weights exceed `LARGE_WEIGHTS_BYTES`."""
        return self.mapping is not None

    @property
    def labels(self) -> tuple[str, str]:
        """The negative label, then the positive label."""
        return self.config.labels

    @property
    def kind(self) -> ConfidenceKindName:
        """The confidence function."""
        return self.config.confidence

    @property
    def preprocessing(self) -> Preprocessing:
        return self.config.preprocessing

    @property
    def tensors(self) -> dict[str, NDArray[Any]]:
        """Every input of the graph except `pixels`, by name."""
        return self.weights | {
            "mean": np.array(self.preprocessing.mean, np.float32),
            "std": np.array(self.preprocessing.std, np.float32),
        }

    @cached_property
    def training_hashes(self) -> frozenset[str] | None:
        """The `image_hash` of each training image, or None if the training images are unknown."""
        path = self.directory / TRAINING_HASHES_FILE
        return frozenset(path.read_text("ascii", "replace").split()) if path.exists() else None


def _find_model_file(directory: Path, name: str) -> Path:
    if not (directory / name).is_file():
        raise ModelError(f"not a model directory: it has no {name}. `demur package` creates one")
    return directory / name


def _read_model_file(directory: Path, name: str) -> bytes:
    path = _find_model_file(directory, name)
    if path.stat().st_size > _MAX_UNMAPPED_FILE_MIB * 2**20:
        raise ModelError(f"{name} exceeds {_MAX_UNMAPPED_FILE_MIB} MiB")
    return path.read_bytes()


def _compute_fingerprint(
    stored_config: dict[str, JsonValue], weight_hashes: dict[str, list[object]], graph: bytes
) -> str:
    # Certificates store the result, so these keys must not change. The config is hashed as stored,
    # not as parsed, so that a field added by a later release has no effect.
    content = {
        "description": stored_config,
        "graph": hashlib.sha256(graph).hexdigest(),
        "weights": weight_hashes,
    }
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
