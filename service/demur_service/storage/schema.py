"""The tables. A change here needs a migration in migrations/versions, and a new REVISION."""

from datetime import UTC, datetime

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    false,
    text,
)

REVISION = "0002"

metadata = MetaData()


def format_timestamp(time: datetime | None = None) -> str:
    """Format `time` (default: now) as fixed-width RFC 3339 in UTC, which sorts as text."""
    time = datetime.now(UTC) if time is None else time.astimezone(UTC)
    return time.isoformat(timespec="microseconds")


def _make_partial_index(name: str, *columns: str, where: str, unique: bool = False) -> Index:
    condition = text(where)
    return Index(name, *columns, unique=unique, sqlite_where=condition, postgresql_where=condition)


def _make_deployment_column() -> Column[str]:
    """The default is for the rows of revision 0001, which had one deployment."""
    return Column("deployment", Text, nullable=False, server_default="default")


_RUN_KEY = ("deployment", "certificate", "policy")

# In SQLite only an INTEGER key is the row's own id; any other costs a second index.
_SEQUENCE = BigInteger().with_variant(Integer, "sqlite")

# One row. Every write locks it first, which puts the writes of all replicas in one order.
state = Table(
    "state",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("revision", BigInteger, nullable=False),  # Incremented to make workers reload.
    Column("audit_length", BigInteger, nullable=False),
    Column("audit_hash", Text, nullable=False),
    Column("group_secret", Text, nullable=False),
)

# Literal SQL, because SQLite uses a partial index only for a query that repeats its condition.
IS_GUARANTEE_EVENT = "kind IN ('guarantee.suspended', 'guarantee.resumed')"

audit = Table(
    "audit",
    metadata,
    Column("sequence", _SEQUENCE, primary_key=True, autoincrement=False),
    Column("id", Text, nullable=False),
    Column("at", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("actor", Text, nullable=False),
    Column("idempotency", Text),
    Column("body", Text, nullable=False),
    Column("hash", Text, nullable=False),
    Index("audit_id", "id", unique=True),
    _make_partial_index(
        "audit_idempotency", "idempotency", where="idempotency IS NOT NULL", unique=True
    ),
    _make_partial_index("audit_guarantee_events", "sequence", where=IS_GUARANTEE_EVENT),
)

keys = Table(
    "keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("number", Integer, nullable=False),
    Column("name", Text, nullable=False),
    Column("role", Text, nullable=False),
    Column("secret_hash", Text, nullable=False),
    Column("created_at", Text, nullable=False),
    Column("expires_at", Text),
    Column("revoked_at", Text),
    Column("rate_per_minute", Integer),
    Column("deployment", Text),  # Null unless the key is bound.
)

# Client keys whose labels feed the monitor.
trusted_keys = Table(
    "trusted_keys",
    metadata,
    Column("key_id", Text, ForeignKey("keys.id"), primary_key=True),
)

models = Table(
    "models",
    metadata,
    Column("fingerprint", Text, primary_key=True),
    Column("created_at", Text, nullable=False),
    Column("negative_label", Text, nullable=False),
    Column("positive_label", Text, nullable=False),
    Column("archive", LargeBinary, nullable=False),  # The first part of its zip.
)

# `fingerprint` is null until the registration is complete.
model_uploads = Table(
    "model_uploads",
    metadata,
    Column("id", Text, primary_key=True),
    Column("fingerprint", Text, ForeignKey("models.fingerprint"), unique=True),
    Column("size_bytes", BigInteger, nullable=False),
    Column("updated_at", Text, nullable=False),
)

# No foreign key: an upload's row is deleted first, and then its parts one by one.
model_parts = Table(
    "model_parts",
    metadata,
    Column("upload", Text, primary_key=True),
    Column("start", BigInteger, primary_key=True),
    Column("content", LargeBinary, nullable=False),
)

certificates = Table(
    "certificates",
    metadata,
    Column("id", Text, primary_key=True),
    Column("created_at", Text, nullable=False),
    Column("document", Text, nullable=False),
)

# The last row of each deployment is in effect.
activations = Table(
    "activations",
    metadata,
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("at", Text, nullable=False),
    Column("actor", Text, nullable=False),
    Column("model", Text, ForeignKey("models.fingerprint"), nullable=False),
    Column("certificate", Text, ForeignKey("certificates.id")),
    _make_deployment_column(),
    Column("retired", Boolean, nullable=False, server_default=false()),
)

# Every calibration attempt, including infeasible ones, since each spends δ.
attempts = Table(
    "attempts",
    metadata,
    Column("key", Text, primary_key=True),
    Column("number", Integer, nullable=False),
    Column("document", Text, nullable=False),
)

# The 64-bit hashes of the images of each calibration dataset.
image_fingerprints = Table(
    "image_fingerprints",
    metadata,
    Column("data_hash", Text, primary_key=True),
    Column("content", LargeBinary, nullable=False),
)

jobs = Table(
    "jobs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("created_at", Text, nullable=False),
    Column("actor", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("queue", Text, nullable=False),
    Column("task", Text, nullable=False),
    Column("request", Text, nullable=False),  # What a retry must match.
    Column("status", Text, nullable=False),
    Column("heard_at", Text, nullable=False),
    Column("done", Integer, nullable=False),
    Column("total", Integer),
    Column("certificate", Text, ForeignKey("certificates.id")),
    Column("error", Text),
    Column("error_code", Text),
    Column("stage", Text),
    Column("summary", Text),
    _make_deployment_column(),
    Index("jobs_status", "status"),
    Index("jobs_newest", "kind", "created_at"),
)

# Result files for download. A backup would keep them past their expiry.
results = Table(
    "results",
    metadata,
    Column("folder", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("part", Integer, primary_key=True, autoincrement=False),
    Column("expires_at", Text, nullable=False),
    Column("content", LargeBinary, nullable=False),
    Index("results_expiry", "expires_at"),
    info={"backed_up": False},
)

# One row: the last audit record that monitoring has consumed, and the monitoring settings.
watch = Table(
    "watch",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("position", BigInteger, nullable=False),
    Column("settings", Text, nullable=False),
)

_IS_SAMPLED, _IS_UNLABELLED = "unit_start IS NOT NULL", "finding IS NULL"
_IS_UNLABELLED_SAMPLE = f"{_IS_SAMPLED} AND {_IS_UNLABELLED}"

# Abstentions and images sampled for audit, keyed by their sequence in the audit log.
reviews = Table(
    "reviews",
    metadata,
    Column("sequence", _SEQUENCE, primary_key=True, autoincrement=False),
    Column("id", Text, nullable=False),
    Column("at", Text, nullable=False),
    Column("certificate", Text, nullable=False),
    Column("policy", Text, nullable=False),
    Column("reference", Text, nullable=False),  # JSON: PostgreSQL's text cannot hold a NUL.
    Column("finding", Text),  # The label that counts: a `LabelRecord`, as JSON.
    # The next six columns are null unless the image was sampled.
    Column("image", Text),  # Its deduplication key.
    Column("unit", Text),  # The group's hash, or else the same as `image`.
    Column("unit_start", BigInteger),  # The sequence of the unit's first image.
    Column("unit_end", Text),  # The time after which no image joins the unit.
    Column("y_pred", Integer),
    Column("confidence", Double),
    # The id of the key that sent the label in `finding`, and when.
    Column("labelled_by", Text),
    Column("labelled_at", Text),
    # The latest label of a client key that is not trusted.
    Column("ignored_key", Text),
    Column("ignored_finding", Text),
    # Labels that counted and were later replaced or removed.
    Column("withdrawn_count", Integer, nullable=False, server_default="0"),
    # Whether one of those was `unknown`.
    Column("was_unknown", Boolean, nullable=False, server_default=false()),
    # Whether its unit began while the API key was drifted. No monitor observes such a unit.
    Column("began_drifted", Boolean, nullable=False, server_default=false()),
    _make_deployment_column(),
    _make_partial_index("reviews_queue", "sequence", where=_IS_UNLABELLED),
    _make_partial_index("reviews_deployment_queue", "deployment", "sequence", where=_IS_UNLABELLED),
    _make_partial_index("reviews_drawn_queue", "sequence", where=_IS_UNLABELLED_SAMPLE),
    _make_partial_index("reviews_drawn", *_RUN_KEY, "unit_start", where=_IS_SAMPLED),
    _make_partial_index("reviews_owed", *_RUN_KEY, "unit_start", where=_IS_UNLABELLED_SAMPLE),
    _make_partial_index("reviews_unit", "unit", "image", where="unit IS NOT NULL"),
    _make_partial_index(
        "reviews_labelled_by", "labelled_by", "labelled_at", where="labelled_by IS NOT NULL"
    ),
    _make_partial_index("reviews_ignored", "ignored_key", where="ignored_key IS NOT NULL"),
    _make_partial_index("reviews_withdrawn", *_RUN_KEY, where="withdrawn_count > 0"),
)

# The queued image that each reviewer is labelling.
review_leases = Table(
    "review_leases",
    metadata,
    Column("holder", Text, primary_key=True),
    Column("sequence", BigInteger, nullable=False, unique=True),
    Column("expires_at", Text, nullable=False),
    info={"backed_up": False},
)

# Every group in the traffic, sampled for audit or not: the monitor needs the sizes of all.
image_groups = Table(
    "image_groups",
    metadata,
    Column("group_hash", Text, primary_key=True),
    Column("deployment", Text, primary_key=True),
    Column("certificate", Text, primary_key=True),
    Column("policy", Text, primary_key=True),
    Column("first_sequence", BigInteger, nullable=False),
    Column("starts_at", Text, nullable=False),
    Column("ends_at", Text, nullable=False),
    Column("is_sampled", Boolean, nullable=False),
    Column("image_count", BigInteger, nullable=False),
    Column("began_drifted", Boolean, nullable=False, server_default=false()),
    Index("image_groups_open", *_RUN_KEY, "ends_at"),
    sqlite_with_rowid=False,
)

# The distinct images of groups that were not sampled, so that a retry does not enlarge a group.
group_members = Table(
    "group_members",
    metadata,
    Column("member_key", LargeBinary, primary_key=True),
    sqlite_with_rowid=False,
)

review_images = Table(
    "review_images",
    metadata,
    Column("id", Text, primary_key=True),
    Column("stored_at", Text, nullable=False),
    Column("png", LargeBinary, nullable=False),
    Index("review_images_oldest", "stored_at"),
    info={"backed_up": False},
)

# Each policy's current monitoring run in each deployment. Positions are sequences in the audit log.
guarantees = Table(
    "guarantees",
    metadata,
    Column("deployment", Text, primary_key=True),
    Column("certificate", Text, ForeignKey("certificates.id"), primary_key=True),
    Column("policy", Text, primary_key=True),
    Column("version", BigInteger, nullable=False),  # Incremented by every update.
    Column("started_after", BigInteger, nullable=False),  # Earlier units are not in the run.
    Column("position", BigInteger, nullable=False),  # The start of the last observed unit.
    Column("first_state", Text, nullable=False),  # The `state` from which a replay starts.
    Column("state", Text, nullable=False),  # A `MonitorState`, as JSON.
    Column("suspension", Text),
    Column("scope", Text, nullable=False, server_default="{}"),  # A `TrafficScope`, as JSON.
    Column("resumed_at", Text),
)

# The label-free drift test of each API key's images.
drift_states = Table(
    "drift_states",
    metadata,
    Column("deployment", Text, primary_key=True),
    Column("key_id", Text, primary_key=True),
    Column("certificate", Text, primary_key=True),
    Column("state", Text, nullable=False),  # JSON.
    Column("drifted_since", Text),
)

# Random samples of a site's traffic, each of which leads to a certificate for that site.
site_samples = Table(
    "site_samples",
    metadata,
    Column("id", Text, primary_key=True),
    Column("created_at", Text, nullable=False),
    Column("deployment", Text, nullable=False),
    Column("key_id", Text),  # Null: all keys.
    Column("model", Text, nullable=False),
    Column("design", Text, nullable=False),  # A `SiteDesign`, as JSON.
    Column("rate", Double, nullable=False),
    Column("secret", Text, nullable=False),  # The key of the hash that selects units.
    Column("window_s", Double, nullable=False),
    Column("unit_count", Integer, nullable=False),
    Column("closes_at", Text),  # Set with the last unit: the time after which no image joins.
    Column("job", Text),  # The latest one.
    Column("ended_at", Text),
    Column("activated_in", Text),  # A deployment. Null in an ended sample: it was cancelled.
    Column("ood_check", Text),  # An `OodCheck`, as JSON.
    Column("scores", LargeBinary),  # A score table without labels, as Parquet.
)

# `sequence`, `id` and `at` are those of the image's decision in the audit log.
site_sample_images = Table(
    "site_sample_images",
    metadata,
    Column("sample", Text, ForeignKey("site_samples.id"), primary_key=True),
    Column("sequence", BigInteger, primary_key=True),
    Column("id", Text, nullable=False),
    Column("at", Text, nullable=False),
    Column("image", Text, nullable=False),  # Its deduplication key.
    Column("group_hash", Text),
    # Whether the sample needs its label, and has not ended.
    Column("is_awaited", Boolean, nullable=False, server_default=false()),
    Index("site_sample_images_image", "sample", "image"),
    Index("site_sample_images_group", "sample", "group_hash"),
    _make_partial_index("site_sample_images_awaited", "sequence", where="is_awaited"),
)

# Counters of decisions and latencies. `mark` is the counter's key.
tallies = Table(
    "tallies",
    metadata,
    Column("span", Integer, primary_key=True),  # In minutes, from `minute` on.
    Column("minute", Integer, primary_key=True),
    Column("series", Text, primary_key=True),
    Column("mark", Text, primary_key=True),
    Column("count", BigInteger, nullable=False),
    Index("tallies_series", "span", "series", "minute"),
    sqlite_with_rowid=False,
)
