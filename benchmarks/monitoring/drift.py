"""The traffic indicators of the bundled model, on a new service for each directory of images.

python -m benchmarks.monitoring.drift DIRECTORY...
"""

import tempfile
from pathlib import Path

import click

import demur
from tests.support.server import Server

_SUFFIXES = {".jpg", ".png", ".tif"}


@click.command(help=__doc__)
@click.argument("directories", nargs=-1, type=click.Path(exists=True, path_type=Path))
def main(directories: tuple[Path, ...]) -> None:
    for directory in directories:
        images = sorted(path for path in directory.rglob("*") if path.suffix in _SUFFIXES)
        with tempfile.TemporaryDirectory() as home, Server(home) as server:
            with demur.Client(server.url, server.admin_key) as client:
                client.predict_batch(images)
            drift = server.http.get("/v1/admin/guarantees").json()["guarantees"][0]["drift"]
        click.echo(f"{directory.name}: {drift['status']}, on {drift['cases']} images")
        for indicator in drift["signs"]:
            change = f"{indicator['expected']:.1%} to {indicator['observed']:.1%}"
            suffix = " (shifted)" if indicator["drifted"] else ""
            click.echo(f"  {indicator['name']}: {change}{suffix}")


if __name__ == "__main__":
    main()
