"""The interface of an inference engine."""

from collections.abc import Sequence
from typing import Protocol

from demur_scoring.images.input_format import InputPixels
from demur_scoring.outputs import EngineOutputs

GPU_CONCURRENCY = 2
"""Batches in flight on a GPU: one is copied and uploaded while another is computed."""

type ImageBatch = Sequence[InputPixels] | InputPixels
"""Preprocessed images (H, W, C), as a list or stacked."""


class Engine(Protocol):
    """Runs the network of one model.

    Attributes:
        device: `cpu` or `cuda`.
        batch_sizes: The sizes to which batches are padded, ascending. Each may use other kernels.
        embedding_width: The number of columns of `EngineOutputs.embedding`; 0 if it is None.
    """

    device: str
    batch_sizes: tuple[int, ...]
    embedding_width: int

    def infer(self, images: ImageBatch) -> EngineOutputs:
        """Run the network on 1 to `batch_sizes[-1]` images. Blocking and thread-safe."""
