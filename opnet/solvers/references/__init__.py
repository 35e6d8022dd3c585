"""True solutions of the built-in problems, for making records and for testing. NumPy only.

Each has the signature that a user's own solver has, `solve(inputs, grid, constants)`:

- `inputs[name]` is (cases,) for a scalar. For a function it is a callable that takes one array of
  positions per coordinate and gives the exact values on that grid, (cases, *lengths).
- `grid` maps each coordinate to its positions, anywhere in the domain and in any order.
- The answer maps each output to (cases, *lengths), with the axes in the domain's order.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opnet.errors import UserError

Function = Callable[..., np.ndarray]
Inputs = Mapping[str, Any]
Grid = Mapping[str, np.ndarray]
Constants = Mapping[str, float]
Solution = dict[str, np.ndarray]

WORST_ERROR = 1e-3
"""A solver that cannot show a smaller error than this gives no answer."""


def unsolved(cause: str) -> UserError:
    return UserError(
        f"The problem's reference solver has no trustworthy answer: {cause}.\n"
        "Change the constants or the input's family, or set problem.reference=null to train without it."
    )
