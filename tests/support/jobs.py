"""Waiting for the service's jobs."""

from tests.support.server import wait_until


def wait_for_job(http, response):
    """Return the job that `response` accepted, once it has succeeded or failed."""
    assert response.status_code == 202, response.text

    def get_ended_job():
        job = http.get(response.headers["location"]).json()
        return job["status"] in ("succeeded", "failed") and job

    return wait_until(get_ended_job, 180, "the job")
