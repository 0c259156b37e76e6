"""`demur keys`: manage API keys."""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import click

from demur.cli import options
from demur.cli.progress import print_status
from demur.cli.state import get_actor, open_database


@click.group("keys")
def command() -> None:
    """Create, list and revoke API keys. A running service applies changes within a second.

    \b
    Example:
      demur keys create --name scanner-3
    """


@command.command()
@click.option("--name", default="unnamed", help="Who or what will use the key.")
@click.option(
    "--role",
    type=click.Choice(["client", "reviewer", "admin"]),
    default="client",
    show_default=True,
    help="A reviewer labels queued images, and cannot see predictions.",
)
@click.option(
    "--deployment",
    metavar="NAME",
    help="Bind a client or reviewer key: it reaches this deployment alone, with no parameter.",
)
@click.option("--days", type=click.FloatRange(0, 36500, min_open=True), help="Days until expiry.")
@click.option(
    "--rate-per-minute", type=click.IntRange(1), help="The rate limit. A batch counts each image."
)
@click.option(
    "--new-database", is_flag=True, help="Create the database, for a service that has not run yet."
)
@options.home
@options.as_json
def create(
    days: float | None, new_database: bool, home: Path | None, as_json: bool, **key_options: Any
) -> None:
    """Create a key and print its secret, which is not shown again.

    \b
    Example:
      demur keys create --name scanner-3 --days 365 --rate-per-minute 6000
    """
    from demur_service.schemas.api_keys import ApiKeyCreate
    from demur_service.storage import api_keys
    from demur_service.storage.deployments import DeploymentStore

    expires_at = datetime.now(UTC) + timedelta(days) if days else None
    request = ApiKeyCreate.from_options(expires_at=expires_at, **key_options)
    with open_database(home, create=new_database) as database:
        key = api_keys.create_key(database, request, get_actor())
        names = [activation.deployment for activation in DeploymentStore(database).list_current()]
    print_status(f"Created the {key.role} key {key.id} in {database.location}.")
    if key.deployment and key.deployment not in names:
        print_status(
            f"There is no deployment {key.deployment} yet (only: {', '.join(names) or 'none'}). "
            "The key is refused until a certificate is activated there."
        )
    click.echo(key.model_dump_json() if as_json else key.key)


@command.command("list")
@options.home
@options.as_json
def list_keys(home: Path | None, as_json: bool) -> None:
    """List every key, without its secret.

    \b
    Example:
      demur keys list --json
    """
    from demur_service.storage import api_keys

    with open_database(home) as database:
        keys = api_keys.load_keys_by_secret_hash(database).values()
    if as_json:
        click.echo(json.dumps([key.model_dump(mode="json") for key in keys]))
        return
    row_format = "{:12}  {:8}  {:7}  {:10}  {:>8}  {}"
    click.echo(row_format.format("id", "role", "status", "expires", "rate/min", "name"))
    for key in keys:
        expires = f"{key.expires_at:%Y-%m-%d}" if key.expires_at else "never"
        rate = key.rate_per_minute or "any"
        name = f"{key.name} (only {key.deployment})" if key.deployment else key.name
        click.echo(row_format.format(key.id, key.role, key.status, expires, rate, name))


@command.command()
@click.argument("key_id", metavar="ID")
@click.option("--yes", is_flag=True, help="Revoke even the last active admin key.")
@options.home
def revoke(key_id: str, yes: bool, home: Path | None) -> None:
    """Revoke a key permanently.

    \b
    Example:
      demur keys revoke 3f9c2a71b0de
    """
    from demur_core.errors import DemurError
    from demur_service.schemas.api_keys import LAST_ADMIN_KEY
    from demur_service.storage import api_keys

    with open_database(home) as database:
        try:
            key = api_keys.revoke_key(database, key_id, get_actor(), allow_last_admin=yes)
        except DemurError as error:
            if error.code != LAST_ADMIN_KEY:
                raise
            raise click.UsageError(f"{error} To revoke it anyway, add --yes.") from error
    print_status(f"Revoked {key.id}.")
