"""SOAP (Vyas et al., 2024): Adam, run in the eigenbasis of each weight's gradient covariances.

It does not derive from torch.optim.Optimizer, whose first use imports the compiler. That takes longer
than many whole fits. The loop uses only what the two have in common.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

# A longer axis, or one of a vector, is left as it is: rotating it would cost more than it saves.
LONGEST_AXIS = 256


def _rotate(tensor: Tensor, bases: Sequence[Tensor | None], back: bool = False) -> Tensor:
    shape = tensor.shape
    for size, basis in zip(shape, bases, strict=True):
        # Each product moves the finished axis to the back, so the axes end up in order.
        tensor = tensor.reshape(size, -1).T
        if basis is not None:
            tensor = tensor @ (basis.T if back else basis)
    return tensor.reshape(shape)


class Soap:
    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float,
        betas: Sequence[float] = (0.95, 0.95),
        eps: float = 1e-12,
        refresh: int = 10,
    ) -> None:
        self.params = list(params)
        self.param_groups = [{"lr": lr}]
        self.betas, self.eps, self.refresh = betas, eps, refresh
        self.steps = 0
        self.means = [torch.zeros_like(weight) for weight in self.params]
        self.squares = [torch.zeros_like(weight) for weight in self.params]
        self.covariances = [
            [w.new_zeros(n, n) if w.dim() > 1 and 1 < n <= LONGEST_AXIS else None for n in w.shape]
            for w in self.params
        ]
        self.bases: list[list[Tensor | None]] = [[None] * weight.dim() for weight in self.params]

    @torch.no_grad()
    def step(self) -> None:
        first, second = self.betas
        gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in self.params]
        for gradient, covariances in zip(gradients, self.covariances, strict=True):
            for axis, covariance in enumerate(covariances):
                if covariance is not None:
                    rows = gradient.movedim(axis, 0).flatten(1)
                    covariance.addmm_(rows, rows.T, beta=second, alpha=1 - second)
        if self.steps % self.refresh == 0:
            for number in range(len(self.params)):
                self._follow_covariances(number)
        self.steps += 1
        if self.steps == 1:
            return  # the first gradient only sets the bases

        rotated = [_rotate(gradient, bases) for gradient, bases in zip(gradients, self.bases, strict=True)]
        torch._foreach_lerp_(self.means, rotated, 1 - first)
        torch._foreach_mul_(self.squares, second)
        torch._foreach_addcmul_(self.squares, rotated, rotated, 1 - second)
        sizes = torch._foreach_sqrt(self.squares)
        torch._foreach_add_(sizes, self.eps)
        moves = [
            _rotate(move, bases, back=True)
            for move, bases in zip(torch._foreach_div(self.means, sizes), self.bases, strict=True)
        ]
        unbiased = (1 - second ** (self.steps - 1)) ** 0.5 / (1 - first ** (self.steps - 1))
        torch._foreach_add_(self.params, moves, alpha=-self.param_groups[0]["lr"] * unbiased)

    def _follow_covariances(self, number: int) -> None:
        """One step of subspace iteration on each axis. The moments move along into the new bases."""
        bases = self.bases[number]
        mean = _rotate(self.means[number], bases, back=True)
        for axis, (basis, covariance) in enumerate(zip(bases, self.covariances[number], strict=True)):
            if covariance is None:
                continue
            # Scaled, so that tiny gradients do not underflow; finite, so that the loop reports divergence.
            covariance = (covariance / covariance.trace()).nan_to_num(0, 0, 0)
            # The factorisations are small, and not every device has them.
            if basis is None:
                bases[axis] = torch.linalg.eigh(covariance.cpu().double())[1].flip(1).to(covariance)
                continue
            image = torch.addmm(basis, covariance, basis, beta=1e-12)
            order = (basis * image).sum(0).argsort(descending=True, stable=True)
            self.squares[number] = self.squares[number].index_select(axis, order)
            bases[axis] = torch.linalg.qr(image[:, order].cpu())[0].to(basis).contiguous()
        self.means[number] = _rotate(mean, bases).contiguous()

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("steps", "means", "squares", "covariances", "bases")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        def placed(value: Any) -> Any:
            if isinstance(value, list):
                return [placed(item) for item in value]
            return value.to(self.params[0].device, copy=True) if isinstance(value, Tensor) else value

        for key in self.state_dict():
            setattr(self, key, placed(state[key]))
