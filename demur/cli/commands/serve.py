"""`demur serve`: run the HTTP service."""

from typing import Any

import click

from demur.cli import options


@click.command("serve")
@click.option("--host", help="The address to listen on.  [default: 127.0.0.1]")
@click.option("--port", type=int, help="0 selects a free port.  [default: 8000]")
@options.home
@click.option(
    "--model",
    type=options.EXISTING_DIRECTORY,
    help="A model directory.  [default: the one served last, or the bundled one]",
)
@click.option(
    "--certificate",
    type=options.EXISTING_FILE,
    help="[default: certificate.json in the model directory]",
)
@click.option("--device", type=options.DEVICES, help="[default: auto]")
@click.option(
    "--demo", is_flag=True, default=None, help="Serve a demonstration certificate beyond loopback."
)
@click.option("--workers", type=int, help="[default: one per core]")
@click.option(
    "--tls-certificate",
    type=options.EXISTING_FILE,
    help="Serve HTTPS with this PEM certificate chain.",
)
@click.option(
    "--tls-key", type=options.EXISTING_FILE, help="Its private key, if that is in another file."
)
@click.option(
    "--tls-client-ca",
    type=options.EXISTING_FILE,
    help="Accept only clients with a certificate from this CA.",
)
def command(**settings: Any) -> None:
    """Run the HTTP service.

    The first start prints an admin key, unless DEMUR_ADMIN_KEY sets one. Each option is also an
    environment variable, such as DEMUR_PORT.

    \b
    Example:
      demur serve --model my-model --certificate certificate.json
    """
    from demur_service.server.main import serve
    from demur_service.settings import Settings

    serve(Settings.from_options(**settings), click.echo)
