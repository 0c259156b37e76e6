"""A network captured as CUDA graphs: one launch for a batch, not one for each kernel."""

import gc
import threading
from collections.abc import Callable, Sequence
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from demur_core.errors import ModelError
from demur_scoring.engines.base import ImageBatch
from demur_scoring.images.input_format import InputFormat

cuda_setup_lock = threading.Lock()
"""Held while an engine is built, since torch captures one graph at a time."""

_TORCH_STREAM_POOL_SIZE = 32
_runners_by_stream: WeakValueDictionary[int, CudaGraphRunner] = WeakValueDictionary()


class CudaGraphRunner:
    """A stream with its own buffers and a graph for each batch size, for one thread at a time.

    Runners share only the weights, so the copies and kernels of several overlap. Create them while
    holding `cuda_setup_lock`, with gradients disabled.

    Args:
        forward: Maps pixels (N, H, W, C) on the GPU to fp32 outputs (N, K).
        batch_sizes: The values of N to capture.
        input_format: The shape and data type of an image.

    Raises:
        ModelError: Every CUDA stream of torch's pool belongs to another runner.
    """

    def __init__(
        self,
        forward: Callable[[Tensor], Tensor],
        batch_sizes: Sequence[int],
        input_format: InputFormat,
    ) -> None:
        self._forward = forward  # The graphs hold only the addresses of its weights.
        self._stream = _reserve_stream(self)
        self._completion_event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        shape = (max(batch_sizes), *input_format.shape)
        dtype = getattr(torch, input_format.dtype)
        self._host_pixels = torch.zeros(shape, dtype=dtype, pin_memory=True)
        self._device_pixels = self._host_pixels.cuda()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for batch_size in batch_sizes:  # Libraries choose kernels and allocate on first use.
                output_width = forward(self._device_pixels[:batch_size]).shape[1]
        self._host_outputs = torch.zeros((max(batch_sizes), output_width), pin_memory=True)
        self._device_outputs = self._host_outputs.cuda()
        # Collecting a discarded engine's graphs in this thread during a capture would abort it.
        gc.collect()
        # Largest first, so that the smaller graphs reuse its memory.
        memory_pool = torch.cuda.graph_pool_handle()
        self._graphs = {size: torch.cuda.CUDAGraph() for size in sorted(batch_sizes, reverse=True)}
        for size, graph in self._graphs.items():
            # Thread-local, since other threads keep serving the model that this one replaces.
            with torch.cuda.graph(
                graph, pool=memory_pool, stream=self._stream, capture_error_mode="thread_local"
            ):
                self._device_outputs[:size].copy_(forward(self._device_pixels[:size]))

    def run_batch(self, images: ImageBatch, batch_size: int) -> NDArray[np.float32]:
        """Upload `images`, replay the graph of `batch_size`, and return their output rows."""
        host_pixels = self._host_pixels[: len(images)]
        np.stack(list(images), out=host_pixels.numpy())
        with torch.cuda.stream(self._stream):
            self._device_pixels[: len(images)].copy_(host_pixels, non_blocking=True)
            self._graphs[batch_size].replay()
            self._host_outputs.copy_(self._device_outputs, non_blocking=True)
            self._completion_event.record(self._stream)
        self._completion_event.synchronize()
        return self._host_outputs.numpy()[: len(images)].copy()


def _reserve_stream(runner: CudaGraphRunner) -> torch.cuda.Stream:
    """Return a stream that no other runner uses.

    torch allocates streams round-robin from a pool, and the graphs captured on one stream share a
    cuBLAS workspace, so they must not be replayed concurrently.
    """
    for _ in range(_TORCH_STREAM_POOL_SIZE):
        stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        if _runners_by_stream.setdefault(stream.cuda_stream, runner) is runner:
            return stream
    raise ModelError("too many models are loaded on the GPU: every CUDA stream is in use")
