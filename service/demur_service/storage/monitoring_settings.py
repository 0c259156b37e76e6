"""The settings of monitoring. They are in the database, so that all replicas agree."""

import sqlalchemy as sa

from demur_service.schemas.monitoring import MonitoringSettings
from demur_service.storage.audit_log import record_event
from demur_service.storage.database import Database
from demur_service.storage.schema import state, watch


def load_settings(connection: sa.Connection) -> MonitoringSettings:
    """The current settings."""
    document = connection.execute(sa.select(watch.c.settings)).scalar_one()
    return MonitoringSettings.model_validate_json(document)


def update_settings(
    database: Database, changes: MonitoringSettings, actor: str
) -> MonitoringSettings:
    """Store the fields that are set in `changes`, notify every worker, and return all settings."""
    values = changes.model_dump(exclude_unset=True)
    with database.write(increment_revision=True) as connection:
        settings = load_settings(connection).model_copy(update=values)
        connection.execute(watch.update().values(settings=settings.model_dump_json()))
        record_event(connection, "watch.changed", actor, **values)
    return settings


def load_sampling_secret(connection: sa.Connection) -> str:
    """The secret from which every replica derives the key of the audit sampler."""
    secret: str = connection.execute(sa.select(state.c.group_secret)).scalar_one()
    return secret
