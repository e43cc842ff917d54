"""The base class of every validated config."""

import os
import reprlib
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ksd_tf.config.defaults import Values
from ksd_tf.config.names import require_known
from ksd_tf.errors import SettingsError

Text = Annotated[str, Field(min_length=1)]


class BaseConfig(BaseModel):
    """Frozen, validated values. The docstring under each field is its help text."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @classmethod
    def from_dict(cls, values: Values) -> Self:
        """Validate `values`, and raise `SettingsError` with the first error in one line."""
        for name, value in values.items():
            field = cls.model_fields[require_known("setting", name, cls.model_fields)]
            # pydantic would read True as 1.
            if isinstance(value, bool) and field.annotation not in (bool, bool | None):
                raise SettingsError(f"{name} must not be a boolean; got {value!r}.")
        converted = {
            name: os.fspath(v) if isinstance(v, os.PathLike) else v for name, v in values.items()
        }
        try:
            return cls.model_validate(converted)
        except ValidationError as error:
            first_error = error.errors()[0]
            if isinstance(cause := first_error.get("ctx", {}).get("error"), SettingsError):
                raise cause from None
            expected = first_error["msg"].removeprefix("Input ")
            actual = reprlib.repr(first_error["input"])  # YAML aliases can make a value enormous
            raise SettingsError(f"{first_error['loc'][0]} {expected}; got {actual}.") from None

    def update(self, **values: Any) -> Self:
        """Return a validated copy with `values` replaced."""
        return self.from_dict(self.model_dump() | values)
