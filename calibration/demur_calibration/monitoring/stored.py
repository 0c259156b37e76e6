"""The base class of the monitor's state, which the service stores as JSON."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class StoredState(BaseModel):
    """An unknown key is an error, so that a renamed field cannot reset evidence silently."""

    model_config = ConfigDict(extra="forbid", validate_by_name=True, serialize_by_alias=True)


def make_stored_field(key: str, **options: Any) -> Any:
    """A field whose JSON key is `key`. `options` are those of `pydantic.Field`."""
    return Field(validation_alias=key, serialization_alias=key, **options)
