"""Reference logits on synthetic inputs, which an engine must reproduce before it scores images."""

import hashlib
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from demur_core.base_model import FrozenModel
from demur_core.errors import ModelError
from demur_core.ood_check import OodCheck
from demur_scoring.images.input_format import InputFormat, InputPixels
from demur_scoring.input_checks.ood_detector import decode_array
from demur_scoring.outputs import NUM_CLASSES, EngineOutputs

InferenceFunction = Callable[[InputPixels], EngineOutputs]

# Well above the rounding error of float32, and well below that of bf16.
_TOLERANCE = 1e-4
_CELL_SIZES_PX = (1, 3, 8, 32)
_EMBEDDING_CELL_SIZE_PX = 8
_EMBEDDING_TOLERANCE = 1e-3


class ReferenceCase(FrozenModel):
    """The output row (logits, then auxiliary outputs) for the reference input of `cell_px`."""

    cell_px: int = Field(gt=0)
    logits: list[float] = Field(min_length=NUM_CLASSES)


class ReferenceOutputs(FrozenModel):
    """`tolerance` is relative to a case's largest absolute logit, or to 1 if that is larger."""

    tolerance: float = Field(gt=0, le=0.01)
    cases: list[ReferenceCase] = Field(min_length=1)

    @classmethod
    def from_engine(cls, infer: InferenceFunction, input_format: InputFormat) -> ReferenceOutputs:
        """Record the outputs of `infer` on reference inputs of `input_format`.

        Raises:
            ModelError: An output is not finite.
        """
        cases = []
        for cell_px in _CELL_SIZES_PX:
            logits = infer(make_reference_input(input_format, cell_px)).to_array()[0]
            if not np.isfinite(logits).all():
                raise ModelError("the network's logits are not finite: its weights are invalid")
            cases.append(ReferenceCase(cell_px=cell_px, logits=logits.tolist()))
        return cls(tolerance=_TOLERANCE, cases=cases)

    def verify_engine(
        self,
        infer: InferenceFunction,
        input_format: InputFormat,
        engine_name: str,
        batch_size: int = 1,
    ) -> None:
        """Compare the outputs of `infer` with every case, at each index of a batch.

        Raises:
            ModelError: An output deviates by more than `tolerance`. It names `engine_name`.
        """
        for case in self.cases:
            batch = make_reference_input(input_format, case.cell_px).repeat(batch_size, axis=0)
            logits = infer(batch).to_array()
            expected = np.tile(case.logits, (batch_size, 1))
            deviation = np.inf
            if logits.shape == expected.shape:
                deviation = np.abs(logits - expected).max() / max(1, np.abs(expected).max())
            if not deviation <= self.tolerance:
                raise ModelError(
                    f"{engine_name} does not reproduce the model's reference logits (deviation "
                    f"{deviation:.2g}, tolerance {self.tolerance:g}), so no certificate of this "
                    "model would hold. The model was edited, or this hardware rounds differently"
                )


def compute_reference_embedding(
    infer: InferenceFunction, input_format: InputFormat
) -> NDArray[np.float32]:
    """Return the embedding that `infer` gives a synthetic image; empty if it has none."""
    embedding = infer(make_reference_input(input_format, _EMBEDDING_CELL_SIZE_PX)).embedding
    return np.zeros(0, np.float32) if embedding is None else embedding[0]


def verify_embedding(infer: InferenceFunction, input_format: InputFormat, check: OodCheck) -> None:
    """Raise ModelError unless `infer` computes the features that `check` was fitted on."""
    actual, expected = (
        compute_reference_embedding(infer, input_format),
        decode_array(check.reference),
    )
    tolerance = _EMBEDDING_TOLERANCE * np.abs(expected).max()
    if actual.shape != expected.shape or not np.abs(actual - expected).max() <= tolerance:
        raise ModelError(
            "this engine does not reproduce the features that the out-of-distribution check was "
            "fitted on: use the device of the calibration, or calibrate from images on this one"
        )


def make_reference_input(input_format: InputFormat, cell_px: int) -> InputPixels:
    """Return a batch (1, H, W, C) of pseudorandom coloured squares of side `cell_px`.

    It contains no patient data. Stored models depend on it, so it must never change.
    """
    height_px, width_px, channel_count = input_format.shape
    shape = (1, math.ceil(height_px / cell_px), math.ceil(width_px / cell_px), channel_count)
    random_bytes = hashlib.shake_256(str(cell_px).encode()).digest(math.prod(shape))
    colours = np.frombuffer(random_bytes, np.uint8).reshape(shape)
    rows, columns = np.arange(height_px) // cell_px, np.arange(width_px) // cell_px
    return np.ascontiguousarray(colours[:, rows][:, :, columns], input_format.dtype)
