"""Memory of packaging, registering, serving, backing up and restoring a 1.2 GB ViT-L.

    python -m benchmarks.large_model [--architecture NAME] [--workers N]

Its weights are random. Requires the extra `torch`, and 12 GB of temporary space. Memory is the sum
of the proportional set size (PSS) over a process tree, in GB of 10^9 bytes, sampled twice a
second. The exit status is 1 if the service reaches 3 GB.
"""

import shutil
import subprocess
import tempfile
import time
import zipfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path

import click
import psutil

from benchmarks.operations.harness import TILES, format_durations
from demur_scoring.model.artifact import Model
from tests.support.certified import make_certificate
from tests.support.server import DEMUR_EXECUTABLE, Server, build_environment, wait_until

MAX_SERVICE_GB = 3
_SAMPLING_INTERVAL_S = 0.5
_TIMEOUT_S = 1800


def measure_pss_gb(pid: int) -> float:
    size_bytes = 0
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                size_bytes += process.memory_full_info().pss
    return size_bytes / 1e9


def measure_step(
    name: str, pid: int, step: Callable[[], object], server: Server | None = None
) -> float:
    """Print and return the peak PSS of `pid` during `step`. Meanwhile, `server` gets requests."""
    started_at, peak_gb, latencies_s = time.monotonic(), 0.0, []
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(step)
        while wait([future], _SAMPLING_INTERVAL_S).not_done:
            peak_gb = max(peak_gb, measure_pss_gb(pid))
            if server:
                response = server.http.post("/v1/predict", content=TILES[0][1]).raise_for_status()
                latencies_s.append(response.elapsed.total_seconds())
        future.result()
    decisions = f"; decisions meanwhile: {format_durations(latencies_s)}" if latencies_s else ""
    print(f"{name}: {time.monotonic() - started_at:.0f} s, peak {peak_gb:.2f} GB{decisions}")
    return peak_gb


def measure_command(name: str, *arguments: object, server: Server | None = None) -> None:
    command = [DEMUR_EXECUTABLE, *map(str, arguments)]
    with subprocess.Popen(command, env=build_environment(), stdout=subprocess.DEVNULL) as process:
        measure_step(name, process.pid, process.wait, server)
    if process.returncode:
        raise click.ClickException(f"{name} exited with {process.returncode}")


def write_checkpoint(architecture: str, path: Path) -> None:
    import safetensors.torch
    import timm
    import torch

    with torch.device("meta"):
        network = timm.create_model(architecture, num_classes=2)
    torch.manual_seed(0)
    tensors = {
        name: 0.02 * torch.randn(tensor.shape) + ("norm" in name and name.endswith("weight"))
        for name, tensor in network.state_dict().items()
    }
    safetensors.torch.save_file(tensors, path)


def package_model(architecture: str, directory: Path) -> tuple[str, Path]:
    """Return the fingerprint and the zip of a new model."""
    checkpoint, output_directory = directory / "checkpoint.safetensors", directory / "model"
    with ProcessPoolExecutor(1) as pool:
        pool.submit(write_checkpoint, architecture, checkpoint).result()
    print(f"weights: {checkpoint.stat().st_size / 1e9:.2f} GB")
    options = f"--architecture timm/{architecture} --size 224 --labels non-tumor,tumor"
    options += " --mean 0.5,0.5,0.5 --std 0.5,0.5,0.5"
    measure_command("package", "package", checkpoint, *options.split(), "--out", output_directory)
    checkpoint.unlink()
    with zipfile.ZipFile(directory / "model.zip", "w") as archive:
        for path in output_directory.iterdir():
            archive.write(path, path.name)
    fingerprint = Model.load(output_directory).fingerprint
    shutil.rmtree(output_directory)
    return fingerprint, directory / "model.zip"


def measure_service(server: Server, fingerprint: str, archive: Path) -> float:
    """Register and serve the model beside the bundled one, and return the peak PSS."""
    post, pid = partial(server.http.post, timeout=_TIMEOUT_S), server.process.pid
    certificate = make_certificate(fingerprint)

    def register() -> None:
        with archive.open("rb") as file:
            post("/v1/admin/models", files={"model": file}).raise_for_status()

    def activate() -> None:
        post("/v1/admin/certificates", content=certificate.to_json()).raise_for_status()
        post(f"/v1/admin/certificates/{certificate.id}/activate?deployment=vit").raise_for_status()
        wait_until(lambda: server.http.get("/readyz?deployment=vit").is_success, _TIMEOUT_S)

    def predict(image: bytes) -> None:
        response = post("/v1/predict?deployment=vit&policy=everything", content=image)
        if response.raise_for_status().json()["confidence"] is None:
            raise click.ClickException(f"the image was not scored: {response.text}")

    def predict_concurrently() -> None:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(predict, [image for _, image in TILES[:8]]))

    print(f"service with the bundled model: {measure_pss_gb(pid):.2f} GB")
    peak_gb = max(
        measure_step("register", pid, register, server),
        measure_step("activate", pid, activate, server),
        measure_step("8 predictions, 4 at a time", pid, predict_concurrently),
    )
    print(f"service with both models: {measure_pss_gb(pid):.2f} GB")
    return peak_gb


@click.command(help=__doc__)
@click.option("--architecture", default="vit_large_patch16_224", help="A name in timm.")
@click.option("--workers", "worker_count", default=2)
def main(architecture: str, worker_count: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        fingerprint, archive = package_model(architecture, directory)
        backup = directory / "large.backup"
        with Server(directory / "server", workers=worker_count) as server:
            peak_gb = measure_service(server, fingerprint, archive)
            arguments = ("backup", "create", backup, "--home", server.home)
            measure_command("backup", *arguments, server=server)
        shutil.rmtree(server.home)
        measure_command("restore", "backup", "restore", backup, "--home", server.home)
    raise SystemExit(int(peak_gb >= MAX_SERVICE_GB))


if __name__ == "__main__":
    main()
