"""The first tables, and the triggers that keep the audit log append-only."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_SEQUENCE = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def _required(*names: str) -> list[sa.Column[str]]:
    return [sa.Column(name, sa.Text, nullable=False) for name in names]


def _optional(*names: str) -> list[sa.Column[str]]:
    return [sa.Column(name, sa.Text) for name in names]


def upgrade() -> None:
    state = op.create_table(
        "state",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.Column("audit_length", sa.BigInteger, nullable=False),
        *_required("audit_hash", "group_secret"),
    )
    empty = {"id": 1, "revision": 1, "audit_length": 0, "audit_hash": "0" * 64}
    op.bulk_insert(state, [{**empty, "group_secret": secrets.token_hex(32)}])
    _create_audit()
    op.create_table(
        "keys",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("number", sa.Integer, nullable=False),
        *_required("name", "role", "secret_hash", "created_at"),
        *_optional("expires_at", "revoked_at"),
        sa.Column("rate_per_minute", sa.Integer),
    )
    op.create_table(
        "models",
        sa.Column("fingerprint", sa.Text, primary_key=True),
        *_required("created_at", "negative_label", "positive_label"),
        sa.Column("archive", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "certificates",
        sa.Column("id", sa.Text, primary_key=True),
        *_required("created_at", "document"),
    )
    op.create_table(
        "activations",
        sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
        *_required("at", "actor"),
        sa.Column("model", sa.Text, sa.ForeignKey("models.fingerprint"), nullable=False),
        sa.Column("certificate", sa.Text, sa.ForeignKey("certificates.id")),
    )
    op.create_table(
        "attempts",
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("number", sa.Integer, nullable=False),
        *_required("document"),
    )
    op.create_table(
        "jobs",
        sa.Column("id", sa.Text, primary_key=True),
        *_required("created_at", "actor", "kind", "queue", "task", "request", "status", "heard_at"),
        sa.Column("done", sa.Integer, nullable=False),
        sa.Column("total", sa.Integer),
        sa.Column("certificate", sa.Text, sa.ForeignKey("certificates.id")),
        *_optional("error", "error_code", "stage", "summary"),
    )
    op.create_index("jobs_status", "jobs", ["status"])
    op.create_index("jobs_newest", "jobs", ["kind", "created_at"])
    op.create_table(
        "results",
        sa.Column("folder", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("part", sa.Integer, primary_key=True, autoincrement=False),
        *_required("expires_at"),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )
    op.create_index("results_expiry", "results", ["expires_at"])
    _create_watching()


def _create_audit() -> None:
    op.create_table(
        "audit",
        sa.Column("sequence", _SEQUENCE, primary_key=True, autoincrement=False),
        *_required("id", "at", "kind", "actor"),
        *_optional("idempotency"),
        *_required("body", "hash"),
    )
    op.create_index("audit_id", "audit", ["id"], unique=True)
    op.execute(
        "CREATE UNIQUE INDEX audit_idempotency ON audit (idempotency) WHERE idempotency IS NOT NULL"
    )
    if op.get_bind().dialect.name == "sqlite":
        for act in ("update", "delete"):
            op.execute(
                f"CREATE TRIGGER audit_no_{act} BEFORE {act} ON audit "
                "BEGIN SELECT RAISE(ABORT, 'the audit log is append-only'); END"
            )
    else:
        op.execute(
            "CREATE FUNCTION refuse_audit_change() RETURNS trigger LANGUAGE plpgsql AS "
            "$$ BEGIN RAISE EXCEPTION 'the audit log is append-only'; END $$"
        )
        op.execute(
            "CREATE TRIGGER audit_append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON audit "
            "FOR EACH STATEMENT EXECUTE FUNCTION refuse_audit_change()"
        )


def _create_watching() -> None:
    watch = op.create_table(
        "watch",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("position", sa.BigInteger, nullable=False),
        *_required("settings"),
    )
    op.bulk_insert(watch, [{"id": 1, "position": 0, "settings": "{}"}])
    op.create_table(
        "reviews",
        sa.Column("sequence", _SEQUENCE, primary_key=True, autoincrement=False),
        *_required("id", "at", "certificate", "policy", "reference"),
        *_optional("finding", "image", "unit"),
        sa.Column("unit_start", sa.BigInteger),
        *_optional("unit_end"),
        sa.Column("y_pred", sa.Integer),
        sa.Column("confidence", sa.Double),
    )
    drawn, unlabelled = "unit_start IS NOT NULL", "finding IS NULL"
    for name, columns, condition in [
        ("queue", "sequence", unlabelled),
        ("drawn_queue", "sequence", f"{drawn} AND {unlabelled}"),
        ("drawn", "certificate, policy, unit_start", drawn),
        ("owed", "certificate, policy, unit_start", f"{drawn} AND {unlabelled}"),
        ("unit", "unit, image", "unit IS NOT NULL"),
    ]:
        op.execute(f"CREATE INDEX reviews_{name} ON reviews ({columns}) WHERE {condition}")
    op.create_table(
        "review_images",
        sa.Column("id", sa.Text, primary_key=True),
        *_required("stored_at"),
        sa.Column("png", sa.LargeBinary, nullable=False),
    )
    op.create_index("review_images_oldest", "review_images", ["stored_at"])
    op.create_table(
        "guarantees",
        sa.Column("certificate", sa.Text, sa.ForeignKey("certificates.id"), primary_key=True),
        sa.Column("policy", sa.Text, primary_key=True),
        sa.Column("version", sa.BigInteger, nullable=False),
        sa.Column("started_after", sa.BigInteger, nullable=False),
        sa.Column("position", sa.BigInteger, nullable=False),
        *_required("first_state", "state"),
        *_optional("suspension"),
    )
    op.create_table(
        "tallies",
        sa.Column("span", sa.Integer, primary_key=True),
        sa.Column("minute", sa.Integer, primary_key=True),
        sa.Column("series", sa.Text, primary_key=True),
        sa.Column("mark", sa.Text, primary_key=True),
        sa.Column("count", sa.BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_index("tallies_series", "tallies", ["span", "series", "minute"])
