"""Progress bars and status messages, both on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click


def print_status(message: str) -> None:
    """Print `message` to standard error, which keeps standard output for the result."""
    click.echo(message, err=True)


@contextmanager
def show_progress(title: str, unit: str = "image") -> Iterator[Callable[[int, int], None]]:
    """Yield an `on_progress(done, total)` callback. The bar is shown only on a terminal."""
    from tqdm import tqdm

    with tqdm(desc=title, unit=unit, disable=None) as bar:

        def on_progress(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield on_progress
