"""The requests of `demur site`."""

import time
from collections.abc import Mapping
from typing import Any, Literal
from urllib.parse import quote

from demur.client.client import Client
from demur.client.request_specs import RequestSpec
from demur_service.schemas.site_samples import SiteSampleList, SiteSampleState

_PATH = "/v1/admin/site-samples"
_POLL_INTERVAL_S = 0.5


class SiteClient(Client):
    """A client of a service's site samples. It needs an admin key."""

    def start_site_sample(
        self, deployment: str | None, fields: Mapping[str, Any]
    ) -> SiteSampleState:
        """Start a sample. `fields` are those of SiteSampleRequest; None selects a default."""
        body = {name: value for name, value in fields.items() if value is not None}
        parameters = {"deployment": deployment} if deployment else {}
        return self._request_state("POST", _PATH, json=body, params=parameters)

    def list_site_samples(self) -> SiteSampleList:
        """Return the latest samples."""
        return self._send_request(RequestSpec("GET", _PATH, SiteSampleList.model_validate_json))

    def get_site_sample(self, sample_id: str) -> SiteSampleState:
        """Return a sample's current state."""
        return self._request_state("GET", _build_path(sample_id))

    def run_site_step(self, sample_id: str, step: Literal["score", "calibrate"]) -> SiteSampleState:
        """Start the job of `step`, and return the state once it has succeeded or failed."""
        state = self._request_state("POST", f"{_build_path(sample_id)}/{step}")
        while state.job and not state.job.is_finished:
            time.sleep(_POLL_INTERVAL_S)
            state = self.get_site_sample(sample_id)
        return state

    def activate_site_sample(self, sample_id: str, deployment: str) -> SiteSampleState:
        """Serve a sample's certificate in `deployment`, and bind the sampled key to it."""
        path = f"{_build_path(sample_id)}/activate"
        return self._request_state("POST", path, params={"deployment": deployment})

    def cancel_site_sample(self, sample_id: str) -> SiteSampleState:
        """End a sample."""
        return self._request_state("DELETE", _build_path(sample_id))

    def _request_state(self, method: str, path: str, **arguments: Any) -> SiteSampleState:
        spec = RequestSpec(method, path, SiteSampleState.model_validate_json, arguments)
        return self._send_request(spec)


def _build_path(sample_id: str) -> str:
    return f"{_PATH}/{quote(sample_id, safe='')}"
