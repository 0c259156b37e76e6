"""Deployments, drift, group sizes, label sources, review leases and calibration data hashes."""

import json
import time
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "image_fingerprints",
        sa.Column("data_hash", sa.Text, primary_key=True),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )
    _add_deployments()
    _add_label_sources()
    _add_image_groups()
    _add_run_scopes()
    _add_site_samples()
    _add_drift_states()
    _add_model_parts()


def _add_model_parts() -> None:
    op.create_table(
        "model_uploads",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("fingerprint", sa.Text, sa.ForeignKey("models.fingerprint"), unique=True),
        sa.Column("size_bytes", sa.BigInteger, nullable=False),
        sa.Column("updated_at", sa.Text, nullable=False),
    )
    op.create_table(
        "model_parts",
        sa.Column("upload", sa.Text, primary_key=True),
        sa.Column("start", sa.BigInteger, primary_key=True),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )


def _add_site_samples() -> None:
    op.create_table(
        "site_samples",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("created_at", sa.Text, nullable=False),
        sa.Column("deployment", sa.Text, nullable=False),
        sa.Column("key_id", sa.Text),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("design", sa.Text, nullable=False),
        sa.Column("rate", sa.Double, nullable=False),
        sa.Column("secret", sa.Text, nullable=False),
        sa.Column("window_s", sa.Double, nullable=False),
        sa.Column("unit_count", sa.Integer, nullable=False),
        sa.Column("closes_at", sa.Text),
        sa.Column("job", sa.Text),
        sa.Column("ended_at", sa.Text),
        sa.Column("activated_in", sa.Text),
        sa.Column("ood_check", sa.Text),
        sa.Column("scores", sa.LargeBinary),
    )
    table = "site_sample_images"
    op.create_table(
        table,
        sa.Column("sample", sa.Text, sa.ForeignKey("site_samples.id"), primary_key=True),
        sa.Column("sequence", sa.BigInteger, primary_key=True),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("at", sa.Text, nullable=False),
        sa.Column("image", sa.Text, nullable=False),
        sa.Column("group_hash", sa.Text),
        sa.Column("is_awaited", sa.Boolean, nullable=False, server_default=sa.false()),
    )
    op.create_index(f"{table}_image", table, ["sample", "image"])
    op.create_index(f"{table}_group", table, ["sample", "group_hash"])
    op.execute(f"CREATE INDEX {table}_awaited ON {table} (sequence) WHERE is_awaited")


def _add_deployments() -> None:
    """Assign all existing rows to the deployment `default`. Existing keys stay unbound."""
    op.add_column("keys", sa.Column("deployment", sa.Text))
    for table in ("activations", "jobs", "reviews"):
        op.add_column(
            table, sa.Column("deployment", sa.Text, nullable=False, server_default="default")
        )
    op.add_column(
        "activations", sa.Column("retired", sa.Boolean, nullable=False, server_default=sa.false())
    )
    op.drop_index("reviews_drawn")
    op.drop_index("reviews_owed")
    run_units = "deployment, certificate, policy, unit_start"
    for name, columns, condition in [
        ("deployment_queue", "deployment, sequence", "finding IS NULL"),
        ("drawn", run_units, "unit_start IS NOT NULL"),
        ("owed", run_units, "unit_start IS NOT NULL AND finding IS NULL"),
    ]:
        op.execute(f"CREATE INDEX reviews_{name} ON reviews ({columns}) WHERE {condition}")
    # SQLite cannot alter a primary key, so the table is created again.
    runs = op.get_bind().execute(sa.text("SELECT * FROM guarantees")).mappings().all()
    op.drop_table("guarantees")
    guarantees = op.create_table(
        "guarantees",
        sa.Column("deployment", sa.Text, primary_key=True),
        sa.Column("certificate", sa.Text, sa.ForeignKey("certificates.id"), primary_key=True),
        sa.Column("policy", sa.Text, primary_key=True),
        sa.Column("version", sa.BigInteger, nullable=False),
        sa.Column("started_after", sa.BigInteger, nullable=False),
        sa.Column("position", sa.BigInteger, nullable=False),
        sa.Column("first_state", sa.Text, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("suspension", sa.Text),
    )
    op.bulk_insert(guarantees, [{**run, "deployment": "default"} for run in runs])


def _add_drift_states() -> None:
    op.create_table(
        "drift_states",
        sa.Column("deployment", sa.Text, primary_key=True),
        sa.Column("key_id", sa.Text, primary_key=True),
        sa.Column("certificate", sa.Text, primary_key=True),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("drifted_since", sa.Text),
    )
    for table in ("reviews", "image_groups"):
        op.add_column(
            table, sa.Column("began_drifted", sa.Boolean, nullable=False, server_default=sa.false())
        )


def _add_label_sources() -> None:
    op.create_table(
        "trusted_keys", sa.Column("key_id", sa.Text, sa.ForeignKey("keys.id"), primary_key=True)
    )
    op.create_table(
        "review_leases",
        sa.Column("holder", sa.Text, primary_key=True),
        sa.Column("sequence", sa.BigInteger, nullable=False, unique=True),
        sa.Column("expires_at", sa.Text, nullable=False),
    )
    for name in ("labelled_by", "labelled_at", "ignored_key", "ignored_finding"):
        op.add_column("reviews", sa.Column(name, sa.Text))
    op.add_column(
        "reviews", sa.Column("withdrawn_count", sa.Integer, nullable=False, server_default="0")
    )
    op.add_column(
        "reviews", sa.Column("was_unknown", sa.Boolean, nullable=False, server_default=sa.false())
    )
    # A client could label only its own decisions, so the decision's actor sent the label.
    op.execute(
        "UPDATE reviews SET labelled_at = at, "
        "labelled_by = (SELECT actor FROM audit WHERE audit.sequence = reviews.sequence) "
        """WHERE finding LIKE '%"by_client"\\:true}'"""
    )
    for name, columns, condition in [
        ("labelled_by", "labelled_by, labelled_at", "labelled_by IS NOT NULL"),
        ("ignored", "ignored_key", "ignored_key IS NOT NULL"),
        ("withdrawn", "deployment, certificate, policy", "withdrawn_count > 0"),
    ]:
        op.execute(f"CREATE INDEX reviews_{name} ON reviews ({columns}) WHERE {condition}")


def _add_image_groups() -> None:
    op.create_table(
        "image_groups",
        sa.Column("group_hash", sa.Text, primary_key=True),
        sa.Column("deployment", sa.Text, primary_key=True),
        sa.Column("certificate", sa.Text, primary_key=True),
        sa.Column("policy", sa.Text, primary_key=True),
        sa.Column("first_sequence", sa.BigInteger, nullable=False),
        sa.Column("starts_at", sa.Text, nullable=False),
        sa.Column("ends_at", sa.Text, nullable=False),
        sa.Column("is_sampled", sa.Boolean, nullable=False),
        sa.Column("image_count", sa.BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_index(
        "image_groups_open", "image_groups", ["deployment", "certificate", "policy", "ends_at"]
    )
    op.create_table(
        "group_members",
        sa.Column("member_key", sa.LargeBinary, primary_key=True),
        sqlite_with_rowid=False,
    )
    # Revision 0001 recorded only the groups that were sampled for audit.
    op.execute(
        "INSERT INTO image_groups "
        "SELECT unit, 'default', certificate, policy, min(unit_start), min(at), min(unit_end), "
        "true, count(*) FROM reviews WHERE unit <> image GROUP BY unit, certificate, policy"
    )


def _add_run_scopes() -> None:
    """Record the group sizes of each run, so that it continues with its valid evidence."""
    op.add_column("guarantees", sa.Column("scope", sa.Text, nullable=False, server_default="{}"))
    op.add_column("guarantees", sa.Column("resumed_at", sa.Text))
    op.execute(
        "CREATE INDEX audit_guarantee_events ON audit (sequence) "
        "WHERE kind IN ('guarantee.suspended', 'guarantee.resumed')"
    )
    op.execute(
        "UPDATE guarantees SET resumed_at = "
        "(SELECT at FROM audit WHERE audit.sequence = guarantees.started_after + 1) "
        "WHERE started_after > 0"
    )
    connection = op.get_bind()
    runs = sa.text(
        "SELECT certificate, policy, first_state, state, suspension, document, max_group_size "
        "FROM guarantees JOIN certificates ON certificates.id = certificate JOIN ("
        "SELECT certificate, policy, max(image_count) AS max_group_size "
        "FROM guarantees JOIN image_groups USING (certificate, policy) "
        "WHERE first_sequence > started_after GROUP BY certificate, policy"
        ") AS sizes USING (certificate, policy)"
    )
    update = sa.text(
        "UPDATE guarantees SET scope = :scope, state = :state "
        "WHERE certificate = :certificate AND policy = :policy"
    )
    settings = json.loads(connection.execute(sa.text("SELECT settings FROM watch")).scalar_one())
    pause_until = time.time() + settings.get("group_window_s", 12 * 3600)
    for run in connection.execute(runs).all():
        key = {"certificate": run.certificate, "policy": run.policy}
        connection.execute(update, key | _convert_run(run, pause_until))


def _convert_run(run: sa.Row[Any], pause_until: float) -> dict[str, str]:
    """The run's new `scope` and `state`, paused as if its largest group had just arrived."""
    # Revision 0001 raised this limit within a run, and tested groups at a stated prevalence.
    size_limit = json.loads(run.first_state)["largest_group"]
    state = json.loads(run.state) | {"largest_group": size_limit}
    has_image_bounds = json.loads(run.document)["policies"][run.policy]["unit"] == "image"
    pauses = {}
    for name, hypothesis in state["claims"].items():
        is_violated = {
            "group_too_large": run.max_group_size > size_limit,
            "groups_at_stated_prevalence": run.max_group_size > 1 and " at a prevalence " in name,
        }
        for reason in filter(is_violated.get, is_violated):
            # The evidence of a suspended run is kept as the record of its cause.
            if has_image_bounds and not run.suspension:
                pauses[reason] = {"until": pause_until}
                hypothesis["wager"]["wealth"] = [0.0] * len(hypothesis["wager"]["wealth"])
    scope = {"max_group_size": run.max_group_size, "pauses": pauses}
    return {"scope": json.dumps(scope), "state": json.dumps(state)}
