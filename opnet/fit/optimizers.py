"""Building the optimizer that a recipe names."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from opnet.errors import UserError
from opnet.fit.plan import Recipe
from opnet.trust import load


def make_optimizer(recipe: Recipe, weights: list[Tensor], trust: bool) -> Any:
    """Anything with `param_groups`, `step`, `state_dict` and `load_state_dict` will do."""
    kind = load("optimizer", recipe.optimizer, trust)
    try:
        return kind(weights, lr=recipe.lr, **recipe.options)
    except (TypeError, ValueError) as error:
        raise UserError(
            f"Cannot make the optimizer {recipe.optimizer} with {recipe.options}: {error}"
        ) from error
