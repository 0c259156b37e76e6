"""Registered models and activations, as the HTTP interface presents them."""

from datetime import datetime

from pydantic import BaseModel, Field


class Activation(BaseModel):
    """A change of the model and certificate that a deployment serves."""

    number: int
    at: datetime
    actor: str = Field(description="The id of the admin's key, or `start-up`.")
    model: str
    certificate: str | None = Field(description="Null if retired, or started without one.")
    deployment: str
    retired: bool = Field(description="Whether this entry ended the deployment.")


class StoredModel(BaseModel):
    """A registered model."""

    fingerprint: str
    created_at: datetime
    labels: tuple[str, str]
