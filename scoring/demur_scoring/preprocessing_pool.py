"""Worker processes that decode and preprocess files: one process cannot saturate a GPU."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np

from demur_scoring.engines.pixel_buffer import create_memory_file, map_pixel_buffer
from demur_scoring.images.input_format import InputFormat, InputPixels

type PreprocessFunction[Result] = Callable[
    [Sequence[Path | bytes]], Iterable[tuple[Result, InputPixels | None]]
]
"""For each path, a picklable result and the network's input, if there is one."""


class PreprocessingPool(ExitStack):
    """A context manager whose workers return pixels through shared memory.

    Each calling thread has one buffer of `chunk_size` images in `input_format`.
    """

    def __init__(self, process_count: int, chunk_size: int, input_format: InputFormat) -> None:
        super().__init__()
        self._chunk_size = chunk_size
        self._input_format = input_format
        self._thread_state = threading.local()
        context = multiprocessing.get_context("spawn")  # A process that uses CUDA must not fork.
        self._executor = self.enter_context(
            ProcessPoolExecutor(process_count, context, _initialize_worker)
        )

    def preprocess[Result](
        self, function: PreprocessFunction[Result], paths: Sequence[Path | bytes]
    ) -> list[tuple[Result, InputPixels | None]]:
        """Run `function(paths)` in a worker. The pixels are valid until this thread's next call."""
        state = self._thread_state
        if not hasattr(state, "pixels"):
            descriptor = self.enter_context(create_memory_file()).fileno()
            state.pixels = map_pixel_buffer(descriptor, self._chunk_size, self._input_format)
            state.path = f"/proc/{os.getpid()}/fd/{descriptor}"
        future = self._executor.submit(
            _fill_buffer, function, paths, state.path, self._chunk_size, self._input_format
        )
        return [
            (result, state.pixels[index] if has_pixels else None)
            for index, (result, has_pixels) in enumerate(future.result())
        ]


def _initialize_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent shuts the pool down.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Exit when the parent does; the executor's workers would outlive a killed parent."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _fill_buffer[Result](
    function: PreprocessFunction[Result],
    paths: Sequence[Path | bytes],
    buffer_path: str,
    chunk_size: int,
    input_format: InputFormat,
) -> list[tuple[Result, bool]]:
    buffer, results = _open_buffer(buffer_path, chunk_size, input_format), []
    for index, (result, pixels) in enumerate(function(paths)):
        if pixels is not None:
            np.copyto(buffer[index], pixels)
        results.append((result, pixels is not None))
    return results


@cache
def _open_buffer(path: str, chunk_size: int, input_format: InputFormat) -> InputPixels:
    with Path(path).open("r+b") as memory:
        return map_pixel_buffer(memory.fileno(), chunk_size, input_format)
