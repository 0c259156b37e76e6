"""Writing a model directory so that a failure leaves nothing behind."""

import json
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from demur_core.errors import BadInput
from demur_scoring.model.artifact import CONFIG_FILE, GRAPH_FILE, TRAINING_HASHES_FILE, WEIGHTS_FILE
from demur_scoring.model.config import ModelConfig
from demur_scoring.model.reference_check import ReferenceOutputs


def require_no_model(directory: Path) -> None:
    """Raise BadInput if `directory` contains any file of a model."""
    names = (CONFIG_FILE, WEIGHTS_FILE, GRAPH_FILE, TRAINING_HASHES_FILE)
    if any((directory / name).exists() for name in names):
        raise BadInput("the output directory already holds a model or its weights: choose another")


@contextmanager
def stage_model_directory(output_directory: Path) -> Iterator[Path]:
    """Yield an empty directory, whose files are moved to `output_directory` if the block succeeds.

    Raises:
        BadInput: `output_directory` already contains a model.
    """
    require_no_model(output_directory)
    target = output_directory.resolve()
    # On the target's file system, so that the files are renamed rather than copied.
    ancestor = next(path for path in (target, *target.parents) if path.exists())
    with tempfile.TemporaryDirectory(prefix=".demur-", dir=ancestor) as staging_directory:
        yield Path(staging_directory)
        require_no_model(target)
        target.mkdir(parents=True, exist_ok=True)
        # The configuration is last, since it completes the model.
        for path in sorted(Path(staging_directory).iterdir(), key=lambda p: p.name == CONFIG_FILE):
            path.replace(target / path.name)


def write_config(directory: Path, config: ModelConfig, reference: ReferenceOutputs) -> None:
    """Write `model.json` in `directory`."""
    content = config.model_dump(mode="json") | {"reference": reference.model_dump()}
    (directory / CONFIG_FILE).write_text(json.dumps(content, indent=2) + "\n")


def write_training_hashes(directory: Path, training_hashes: Collection[str]) -> None:
    """Write `training_hashes.txt` in `directory`."""
    lines = (f"{image_hash}\n" for image_hash in sorted(training_hashes))
    (directory / TRAINING_HASHES_FILE).write_text("".join(lines))
