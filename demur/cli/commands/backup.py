"""`demur backup`: create and restore backups."""

from pathlib import Path

import click

from demur.cli import options
from demur.cli.state import get_actor, open_unmigrated_database


@click.group("backup")
def command() -> None:
    """Save and restore a service's keys, models, certificates and audit log.

    \b
    Example:
      demur backup create monday.backup
    """


@command.command()
@click.argument("file", type=options.OUTPUT_FILE)
@options.home
def create(file: Path, home: Path | None) -> None:
    """Write a backup, also while the service runs, and print the head of its audit log.

    \b
    Example:
      demur backup create monday.backup
    """
    from demur_service.storage import backup

    with open_unmigrated_database(home) as database:
        click.echo(backup.create_backup(database, file, get_actor()))


@command.command()
@click.argument("file", type=options.EXISTING_FILE)
@options.home
def restore(file: Path, home: Path | None) -> None:
    """Restore a backup into a new home, or into a new PostgreSQL database.

    \b
    Example:
      demur backup restore monday.backup --home /var/lib/demur
    """
    from demur_service.settings import Settings
    from demur_service.storage import backup

    click.echo(backup.restore_backup(file, Settings.from_options(home=home), get_actor()))
