"""Every group in the traffic, sampled for audit or not. A monitor needs the sizes of all."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass

import sqlalchemy as sa

from demur_service.storage.monitor_runs import MonitorRun, RunKey
from demur_service.storage.schema import group_members, image_groups

_SELECT_GROUPS = image_groups.select().where(
    image_groups.c.group_hash.in_(sa.bindparam("hashes", expanding=True))
)
_UPDATE_GROUP = image_groups.update().where(
    *(column == sa.bindparam(f"key_{column.name}") for column in image_groups.primary_key)
)


@dataclass(slots=True, kw_only=True)
class ImageGroup:
    """A row of `image_groups`. No image joins the group after the time `ends_at`."""

    group_hash: str
    deployment: str
    certificate: str
    policy: str
    first_sequence: int
    starts_at: str
    ends_at: str
    is_sampled: bool
    image_count: int = 0
    began_drifted: bool = False

    @property
    def run_key(self) -> RunKey:
        return RunKey(self.deployment, self.certificate, self.policy)

    def compute_member_key(self, image: str) -> bytes:
        """The key of `image` in `group_members`. The prefix keeps a group's rows adjacent."""
        digest = hashlib.blake2b(image.encode(), digest_size=8).digest()
        return self.first_sequence.to_bytes(8) + digest


def list_groups(connection: sa.Connection, group_hashes: Collection[str]) -> list[ImageGroup]:
    """The groups with these hashes, under any policy."""
    if not group_hashes:
        return []
    rows = connection.execute(_SELECT_GROUPS, {"hashes": list(group_hashes)})
    return [ImageGroup(**row._asdict()) for row in rows]


def insert_groups(connection: sa.Connection, groups: Sequence[ImageGroup]) -> None:
    """Store new groups."""
    if groups:
        connection.execute(image_groups.insert(), list(map(asdict, groups)))


def update_group_sizes(connection: sa.Connection, groups: Sequence[ImageGroup]) -> None:
    """Store the `image_count` of existing groups."""
    rows = [
        {f"key_{column.name}": getattr(group, column.name) for column in image_groups.primary_key}
        | {"image_count": group.image_count}
        for group in groups
    ]
    if rows:
        connection.execute(_UPDATE_GROUP, rows)


def find_member_keys(connection: sa.Connection, member_keys: Collection[bytes]) -> set[bytes]:
    """Those of `member_keys` that are stored."""
    if not member_keys:
        return set()
    column = group_members.c.member_key
    return set(connection.scalars(sa.select(column).where(column.in_(member_keys))))


def insert_member_keys(connection: sa.Connection, member_keys: Collection[bytes]) -> None:
    """Store new results of `ImageGroup.compute_member_key`."""
    if member_keys:
        connection.execute(group_members.insert(), [{"member_key": key} for key in member_keys])


def find_first_open_group(connection: sa.Connection, run: MonitorRun, at: str) -> ImageGroup | None:
    """The earliest group of `run` that images may still join after the time `at`."""
    query = image_groups.select().where(
        run.key.match(image_groups),
        image_groups.c.ends_at > at,
        image_groups.c.first_sequence > run.started_after,
    )
    row = connection.execute(query.order_by(image_groups.c.first_sequence).limit(1)).first()
    return ImageGroup(**row._asdict()) if row else None
