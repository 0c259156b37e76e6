import subprocess
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from demur_core.errors import BadInput
from demur_service.settings import Settings
from demur_service.storage import api_keys, audit_log, backup, schema
from demur_service.storage.database import Database, get_schema_revision
from demur_service.storage.model_registry import Registry
from tests.support.server import DEMUR_EXECUTABLE, build_environment


def test_migrations_match_schema(database):
    with database.read() as connection:
        assert get_schema_revision(connection) == schema.REVISION
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


def test_concurrent_initialization_succeeds(settings, tmp_path):
    def start_process(index):
        home = tmp_path / str(index) if settings.database_url else settings.home
        variables = build_environment(home=home, database_url=settings.database_url)
        return subprocess.Popen(
            [DEMUR_EXECUTABLE, "keys", "create", "--new-database"], env=variables
        )

    assert [process.wait() for process in [start_process(index) for index in range(3)]] == [0, 0, 0]
    with closing(Database.open(settings)) as database:
        assert audit_log.verify_chain(database).length == 3


def test_schema_of_later_release_is_rejected(database):
    with database.write() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(BadInput, match="later release"):
        database.migrate()


def test_backup_restores_into_other_backend(settings, database, certified, tmp_path, postgres):
    registry = Registry(database, settings.home)
    registry.add_model(certified.model, "me")
    registry.add_certificate(certified.certificate, "me")
    registry.deployments.activate(certified.model.fingerprint, certified.certificate.id, "me")
    key = api_keys.create_key(database, api_keys.ApiKeyCreate(name="kept"), "me")
    head = backup.create_backup(database, backup_path := tmp_path / "backup", "me")
    other_url = None if settings.database_url else postgres.create_schema_url()
    new_settings = Settings(home=tmp_path / "new", database_url=other_url)
    backup.restore_backup(backup_path, new_settings, "me")
    with closing(Database.open(new_settings)) as new_database:
        assert audit_log.verify_chain(new_database, expected_head=head).length == head.length + 1
        assert (
            api_keys.load_keys_by_secret_hash(new_database)[
                api_keys.hash_secret(key.key.encode())
            ].name
            == "kept"
        )
        restored = Registry(new_database, tmp_path / "new")
        assert (
            restored.get_certificate(restored.deployments.get_current().certificate)
            == certified.certificate
        )
        assert (
            restored.load_model(restored.deployments.get_current().model).fingerprint
            == certified.model.fingerprint
        )
        with pytest.raises(BadInput, match="in use"):
            backup.restore_backup(backup_path, new_settings, "me")


def test_damaged_model_cache_is_refilled(settings, database, certified):
    registry = Registry(database, settings.home)
    registry.add_model(certified.model, "me")
    (registry.load_model(certified.model.fingerprint).directory / "weights.safetensors").write_text(
        "corrupt"
    )
    assert (
        registry.load_model(certified.model.fingerprint).fingerprint == certified.model.fingerprint
    )
