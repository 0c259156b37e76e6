"""The outputs of a network for a batch of images."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from demur_core.errors import ModelError
from demur_core.score import ConfidenceKindName

NUM_CLASSES = 2
MC_PASS_COUNT = 30

_AUXILIARY_WIDTHS: dict[ConfidenceKindName, int] = {
    "softmax": 0,
    "margin": 0,
    "score": NUM_CLASSES,
    "mc-dropout": MC_PASS_COUNT * NUM_CLASSES,
}


@dataclass(frozen=True, slots=True)
class EngineOutputs:
    """The result of `Engine.infer`. Each array has one row for each image.

    Attributes:
        logits: Shape (N, 2): the negative class, then the positive class.
        auxiliary: Shape (N, K): the logits of each pass for `mc-dropout`, the confidence of each
            class for `score`, and no columns otherwise.
        embedding: Shape (N, F): the early features of `engines.feature_tap`, averaged over the
            image. None if the graph has no suitable layer.
    """

    logits: NDArray[np.float32]
    auxiliary: NDArray[np.float32]
    embedding: NDArray[np.float32] | None = None

    @classmethod
    def from_array(
        cls, kind: ConfidenceKindName, array: NDArray[np.float32], embedding_width: int = 0
    ) -> Self:
        """Split the output tensor of a network whose confidence function is `kind`.

        The last `embedding_width` columns of `array` are the embedding.

        Raises:
            ModelError: The rows of `array` do not have the width that `kind` requires.
        """
        embedding = None
        if embedding_width:
            array, embedding = array[:, :-embedding_width], array[:, -embedding_width:]
        expected_width = NUM_CLASSES + _AUXILIARY_WIDTHS[kind]
        if array.shape[1:] != (expected_width,):
            raise ModelError(
                f"the network's output has shape {array.shape}, but {NUM_CLASSES} classes with "
                f"confidence {kind!r} need {expected_width} values for each image"
            )
        return cls(array[:, :NUM_CLASSES], array[:, NUM_CLASSES:], embedding)

    def to_array(self, with_embedding: bool = False) -> NDArray[np.float32]:
        """Concatenate `logits`, `auxiliary` and optionally `embedding`: see `from_array`."""
        embedding = [self.embedding] if with_embedding and self.embedding is not None else []
        return np.concatenate([self.logits, self.auxiliary, *embedding], axis=1)
