"""Client labels that release 0.1.0 counted still count, until an admin withdraws them."""

import sqlite3
from contextlib import closing

from demur_service.settings import Settings
from demur_service.storage.database import Database
from demur_service.storage.reviews import count_unlabelled
from demur_service.storage.trusted_keys import list_label_sources, set_key_trust
from tests.released.test_released_formats import decompress


def get_counts(database, key_id):
    with database.read() as connection:
        [source] = [source for source in list_label_sources(connection) if source.key == key_id]
        queue_length = count_unlabelled(connection, None, sampled_only=False)
        return source.counted_labels, source.ignored_labels, queue_length


def test_stored_client_labels_count_until_they_are_withdrawn(tmp_path):
    # One admin key made and labelled the fixture's decisions. Here it is a client, with 3 labels.
    with closing(sqlite3.connect(decompress("demur.db.gz", tmp_path / "demur.db"))) as connection:
        [key_id] = connection.execute("SELECT actor FROM audit WHERE kind = 'feedback'").fetchone()
        [queue_length] = connection.execute("SELECT sum(finding IS NULL) FROM reviews").fetchone()
        connection.execute(
            "INSERT INTO keys (id, number, name, role, secret_hash, created_at) "
            "VALUES (?, 99, 'integration', 'client', '', '2027-01-01T00:00:00Z')",
            [key_id],
        )
        connection.execute(
            "UPDATE reviews SET finding = replace(finding, ?, ?) WHERE sequence IN "
            "(SELECT sequence FROM reviews WHERE finding IS NOT NULL ORDER BY sequence LIMIT 3)",
            ['"by_client":false', '"by_client":true'],
        )
        connection.commit()

    with closing(Database.open(Settings(home=tmp_path))) as database:
        assert get_counts(database, key_id) == (3, 0, queue_length)
        set_key_trust(database, key_id, False, "admin")
        assert get_counts(database, key_id) == (0, 3, queue_length + 3)
