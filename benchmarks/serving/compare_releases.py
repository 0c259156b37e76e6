"""This checkout's serving throughput beside another release's, in alternating rounds.

    python -m benchmarks.serving.compare_releases DATA OTHER_DEMUR [--seconds 3] [--rounds 5]

OTHER_DEMUR is the other release's `demur` command. Each serves its own bundled model, and then
both serve a 32 px model of release 0.1.0, whose time is mostly the service's overhead.
"""

import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import click

from benchmarks.serving.load import run_server

_FIXTURES = Path(__file__).parents[2] / "tests/released/0.1.0"
_SMALL_MODEL_OPTIONS = [
    f"--model={_FIXTURES}/models/softmax",
    f"--certificate={_FIXTURES}/certificates/by-image.json",
]
_CONNECTION_COUNT = 16


def measure_rates(
    commands: list[list[object]], tile_list: Path, duration_s: int, round_count: int
) -> list[float]:
    """Return each command's median requests per second. A first round warms the servers up."""
    with ExitStack() as stack:
        servers = [
            stack.enter_context(run_server(command, "/v1/predict", tile_list))
            for command in commands
        ]
        rounds = [
            [server.measure_load(tile_list, _CONNECTION_COUNT, duration_s) for server in servers]
            for _ in range(round_count + 1)
        ]
    return [
        statistics.median(result.requests_per_s for result in results)
        for results in zip(*rounds[1:], strict=True)
    ]


@click.command(help=__doc__)
@click.argument("data_directory", type=click.Path(exists=True, path_type=Path))
@click.argument("other_demur", type=click.Path(exists=True))
@click.option("--seconds", "duration_s", default=3)
@click.option("--rounds", "round_count", default=5)
def main(data_directory: Path, other_demur: str, duration_s: int, round_count: int) -> None:
    programs = (other_demur, Path(sys.executable).with_name("demur"))
    scenarios = {
        "bundled": ([], sorted(data_directory.glob("kather-2016/tiles/*/*.jpg"))[::10]),
        "32 px": (_SMALL_MODEL_OPTIONS, sorted(_FIXTURES.glob("images/*.png"))),
    }
    with tempfile.TemporaryDirectory() as directory:
        tile_list = Path(directory, "tiles.txt")
        for name, (options, tiles) in scenarios.items():
            tile_list.write_text("".join(f"{tile}\n" for tile in tiles))
            commands = [[program, "serve", *options] for program in programs]
            other, current = measure_rates(commands, tile_list, duration_s, round_count)
            click.echo(f"{name}: other {other:.0f}/s, this {current:.0f}/s, {current / other:.2f}")


if __name__ == "__main__":
    main()
