"""Traffic of a second site, and its reviewers, for the tests of site samples."""

from demur import Client
from tests.support.models import LABELS, make_tile_png

SITE_SAMPLES = "/v1/admin/site-samples"


def send_tiles(server, key, indices, group=None):
    """Send a distinct tile for each index, with its true label in its reference: odd is tumor."""
    images = [make_tile_png(1 if index % 2 else -1, [7, index]) for index in indices]
    references = [f"{LABELS[index % 2]} {index}" for index in indices]
    with Client(server.url, key) as client:
        return client.predict_batch(images, references=references, group=group)


def label_decisions(server, decisions):
    for decision in decisions:
        body = {"id": decision.id, "label": decision.reference.split()[0]}
        server.http.post("/v1/feedback", json=body).raise_for_status()
