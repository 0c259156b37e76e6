"""The service's settings, from command-line options and environment variables."""

import ipaddress
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import DirectoryPath, Field, FilePath, HttpUrl, ValidationError, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from demur_core.errors import BadInput


class Settings(BaseSettings):
    """Each field is also the variable DEMUR_<FIELD>; docs/settings.md describes them."""

    model_config = SettingsConfigDict(env_prefix="DEMUR_", env_ignore_empty=True, frozen=True)

    home: Path = Field(default_factory=lambda: Path.home() / ".demur")
    database_url: str | None = Field(default=None, repr=False)
    admin_key: str | None = Field(default=None, repr=False, pattern=r"^[!-~]+$")
    group_secret: str | None = Field(default=None, repr=False)

    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    tls_certificate: FilePath | None = None
    tls_key: FilePath | None = None
    tls_client_ca: FilePath | None = None

    model: DirectoryPath | None = None
    certificate: FilePath | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    demo: bool = False

    report_archive_url: HttpUrl | None = Field(default=None, repr=False)
    dicom_reference: Literal["study", "series", "instance"] | None = None
    result_hours: float = Field(default=24, gt=0, le=24 * 366)

    workers: int | None = Field(default=None, ge=1, le=1024)
    queue_size: int = Field(default=128, ge=1)
    client_silence_s: float = Field(default=30, gt=0)
    job_silence_s: float = Field(default=30, gt=0)
    shutdown_s: int = Field(default=25, ge=1)
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    @classmethod
    def from_options(cls, **options: Any) -> Self:
        """Read the environment, overridden by the `options` that are not None.

        Raises:
            BadInput: A value is invalid.
        """
        try:
            return cls(**{name: value for name, value in options.items() if value is not None})
        except ValidationError as error:
            failures = (
                " ".join([*map(str, failure["loc"]), failure["msg"]]) for failure in error.errors()
            )
            raise BadInput(f"bad setting: {'; '.join(failures)}") from None

    @model_validator(mode="after")
    def _check_tls(self) -> Self:
        if (self.tls_key or self.tls_client_ca) and not self.tls_certificate:
            raise ValueError("TLS needs --tls-certificate")
        return self

    @property
    def upload_directory(self) -> Path:
        """The parent of the temporary directories of uploads and jobs."""
        return self.home / "uploads"

    @property
    def allows_demonstration(self) -> bool:
        """Whether a certificate marked `demonstration` may be served."""
        try:
            return self.demo or ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"
