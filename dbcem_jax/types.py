"""Type aliases that every layer uses. Importing them does not import JAX."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import jax

type Params = Any
"""A pytree of network parameters."""
type Metrics = dict[str, jax.Array]
"""An iteration's diagnostics, each a scalar."""
type Settings = Mapping[str, Any]
"""Values by flat setting name."""
type PathLike = str | os.PathLike[str]
