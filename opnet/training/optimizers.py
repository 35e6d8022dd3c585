"""Building the optimizer that a recipe names."""

from __future__ import annotations

import pkgutil
from typing import Any

import torch
from torch import Tensor

from opnet.errors import UserError
from opnet.training.plan import Recipe
from opnet.training.soap import Soap


def is_own(target: str) -> bool:
    """opnet's optimizer, or one of torch's."""
    kind = getattr(torch.optim, target.removeprefix("torch.optim."), None)
    return target == f"{Soap.__module__}.Soap" or (
        target.startswith("torch.optim.") and isinstance(kind, type)
    )


def make_optimizer(recipe: Recipe, weights: list[Tensor], trust: bool) -> Any:
    """Anything with `param_groups`, `step`, `state_dict` and `load_state_dict` will do."""
    if not trust and not is_own(recipe.optimizer):
        raise UserError(
            f"This run trains with {recipe.optimizer}. If you trust whoever made it, add --trust."
        )
    try:
        return pkgutil.resolve_name(recipe.optimizer)(weights, lr=recipe.lr, **recipe.options)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"Cannot make the optimizer {recipe.optimizer} with {recipe.options}: {error}"
        ) from error
