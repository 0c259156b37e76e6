"""The throughput of a model's engine alone: an upper bound for every interface."""

import time
from concurrent.futures import ThreadPoolExecutor

from demur_scoring.cpu_count import get_available_cpu_count
from demur_scoring.engines.factory import create_engine
from demur_scoring.model.artifact import Model
from demur_scoring.model.reference_check import make_reference_input


def measure_engine_rate(model: Model, device: str = "cpu", duration_s: float = 3) -> float:
    """Return the images per second on all CPUs, from pixels that are already in memory."""
    cpu_count = get_available_cpu_count()
    engine = create_engine(model, device, cpu_count)
    image = make_reference_input(model.preprocessing.input_format, 3)
    batch = image.repeat(engine.batch_sizes[-1], axis=0)

    def measure_thread_rate(_thread_index: int) -> float:
        image_count, started_at = 0, time.perf_counter()
        while (elapsed_s := time.perf_counter() - started_at) < duration_s:
            image_count += len(engine.infer(batch).logits)
        return image_count / elapsed_s

    with ThreadPoolExecutor(cpu_count) as pool:
        return sum(pool.map(measure_thread_rate, range(cpu_count)))
