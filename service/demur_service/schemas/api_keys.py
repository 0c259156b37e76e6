"""API keys, as the HTTP interface and the command line present them."""

from datetime import UTC, datetime
from typing import Any, Literal, Self

from pydantic import (
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    computed_field,
    field_validator,
    model_validator,
)

from demur_core.errors import BadInput, format_validation_error
from demur_service.schemas.deployments import ValidDeploymentName

LAST_ADMIN_KEY = "last_admin_key"
"""The error code for an unconfirmed revocation of the last active admin key."""

_MIN_EXPIRY_YEAR = 2000
_MAX_EXPIRY_YEAR = 9000


class ApiKeyCreate(BaseModel):
    """The name, role, expiry, rate limit and deployment of a new API key."""

    model_config = ConfigDict(extra="forbid")

    name: str = Field(pattern=r"^[^\x00-\x1f\x7f-\x9f]{1,100}$", examples=["scanner-3"])
    role: Literal["client", "reviewer", "admin"] = "client"
    expires_at: AwareDatetime | None = None
    rate_per_minute: int | None = Field(
        default=None, ge=1, le=10**9, description="Requests per minute; a batch counts each image."
    )
    deployment: ValidDeploymentName | None = Field(
        default=None, description="Binds a client or reviewer key: it reaches only this deployment."
    )

    @classmethod
    def from_options(cls, **options: Any) -> Self:
        """Validate `options` as the fields. Raises BadInput for the first invalid one."""
        try:
            return cls(**options)
        except ValidationError as error:
            raise BadInput(format_validation_error(error, max_count=1)) from error

    @field_validator("expires_at")
    @classmethod
    def _check_year(cls, expires_at: datetime | None) -> datetime | None:
        if expires_at and not _MIN_EXPIRY_YEAR <= expires_at.year <= _MAX_EXPIRY_YEAR:
            raise ValueError(f"the year must be from {_MIN_EXPIRY_YEAR} to {_MAX_EXPIRY_YEAR}")
        return expires_at

    @model_validator(mode="after")
    def _check_binding(self) -> Self:
        if self.deployment and self.role == "admin":
            raise ValueError(
                "an admin key cannot be bound to a `deployment`: keys, models, certificates and "
                "settings belong to the whole service"
            )
        return self


class ApiKey(ApiKeyCreate):
    """An API key, without its secret."""

    model_config = ConfigDict(extra="ignore")

    id: str
    number: int = Field(description="Its 1-based index in the order of creation.")
    created_at: datetime
    revoked_at: datetime | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def status(self) -> Literal["active", "expired", "revoked"]:
        if self.revoked_at:
            return "revoked"
        return "expired" if self.expires_at and self.expires_at <= datetime.now(UTC) else "active"


class ApiKeyWithSecret(ApiKey):
    """A new API key with its secret, which is returned only once."""

    key: str
