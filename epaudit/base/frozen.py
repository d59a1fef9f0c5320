"""One `replace` for every frozen value: msgspec's structs, and dataclasses such as `Options`."""

import dataclasses
from typing import TYPE_CHECKING, Any

from msgspec import Struct, structs

__all__ = ["replace"]

if TYPE_CHECKING:  # under this name, mypy checks the fields of both kinds
    from dataclasses import replace
else:

    def replace(value: Any, /, **changes: Any) -> Any:
        """A copy with these fields changed."""
        return (structs if isinstance(value, Struct) else dataclasses).replace(value, **changes)
