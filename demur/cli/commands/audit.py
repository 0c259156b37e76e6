"""`demur audit`: verify and export the audit log."""

import json
import sys
from pathlib import Path

import click

from demur.cli import options
from demur.cli.progress import print_status, show_progress
from demur.cli.state import open_unmigrated_database


@click.group("audit")
def command() -> None:
    """Verify and export the log of decisions and admin actions.

    \b
    Example:
      demur audit verify
    """


@command.command()
@click.option(
    "--head",
    metavar="LENGTH:HASH",
    help="A head printed earlier, which must still be in the chain.",
)
@options.home
@options.as_json
def verify(head: str | None, home: Path | None, as_json: bool) -> None:
    """Recompute the hash chain, and print its head. Exit status 1 if a record was altered.

    Keep the head where the database's administrators cannot change it.

    \b
    Example:
      demur audit verify --head "$(cat last-head.txt)"
    """
    from demur_service.storage import audit_log

    expected_head = audit_log.AuditHead.parse(head) if head is not None else None
    with (
        open_unmigrated_database(home) as database,
        show_progress("Verifying", "record") as on_progress,
    ):
        verified_head = audit_log.verify_chain(database, expected_head, on_progress)
    print_status(f"All {verified_head.length:,} records are as they were written.")
    click.echo(
        json.dumps({"records": verified_head.length, "head": str(verified_head)})
        if as_json
        else verified_head
    )


@command.command()
@click.option(
    "--after", type=click.IntRange(0, 2**62), help="Only records after this sequence number."
)
@click.option("--kind", help="Only records of one kind, such as decision.")
@options.home
def export(after: int | None, kind: str | None, home: Path | None) -> None:
    """Write the log to standard output, one JSON object per line.

    \b
    Example:
      demur audit export --kind decision > decisions.jsonl
    """
    from demur_service.storage import audit_log

    with open_unmigrated_database(home) as database, database.snapshot() as connection:
        for record in audit_log.iter_records(connection, after, kind):
            sys.stdout.buffer.write(f"{record.to_json()}\n".encode())
