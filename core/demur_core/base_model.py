"""Pydantic base classes for stored records and for user options."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from demur_core.errors import BadInput, format_validation_error


class FrozenModel(BaseModel):
    """An immutable model that rejects unknown fields and non-finite numbers."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        """Display `str(self)` in IPython."""
        printer.text(str(self))


class BaseOptions(FrozenModel):
    """Options from a user, whose validation errors are raised as BadInput."""

    @classmethod
    def from_options(cls, **options: Any) -> Self:
        """Validate `options`. A value of None selects the default.

        Raises:
            BadInput: An option is unknown or invalid.
        """
        for name in options.keys() - cls.model_fields.keys():
            raise BadInput(f"unknown option {name}: choose from {', '.join(cls.model_fields)}")
        try:
            return cls(**{name: value for name, value in options.items() if value is not None})
        except ValidationError as error:
            raise BadInput(format_validation_error(error, max_count=1)) from error
