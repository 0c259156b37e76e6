"""The names of deployments, and their list as the HTTP interface presents it."""

import re
from datetime import datetime
from typing import Annotated

from pydantic import BaseModel, Field

from demur_core.errors import BadInput

DEFAULT_DEPLOYMENT = "default"
MAX_DEPLOYMENTS = 64
"""Every worker keeps the model of each deployment in memory."""
# Safe in URLs, metric labels and series names. Lower case, so that no two differ by case alone.
DEPLOYMENT_NAME_PATTERN = r"^[a-z0-9][a-z0-9._-]{0,62}$"

ValidDeploymentName = Annotated[str, Field(pattern=DEPLOYMENT_NAME_PATTERN, examples=["north"])]


def validate_deployment_name(name: str) -> str:
    """Return `name`. Raises BadInput if no deployment could have it."""
    if not re.fullmatch(DEPLOYMENT_NAME_PATTERN, name):
        raise BadInput(
            "`deployment` must be 1 to 63 lower-case letters, digits, `.`, `_` or `-`, "
            "starting with a letter or a digit.",
            code="bad_deployment_name",
        )
    return name


class DeploymentSummary(BaseModel):
    """A deployment's latest activation, and its state on the replica that answered."""

    name: str
    model: str
    certificate: str | None = Field(description="Null if the service started without one.")
    population: str | None
    activated_at: datetime
    ready: bool
    not_ready_cause: str | None
    suspended_policies: list[str]
    drifted_keys: int = Field(description="The number of keys whose images have drifted.")
    bound_keys: int = Field(description="The number of active keys that are bound to it.")


class DeploymentList(BaseModel):
    deployments: list[DeploymentSummary]
