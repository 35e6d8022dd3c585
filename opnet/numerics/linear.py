"""Solving with normal matrices, for many right-hand sides at once."""

from collections.abc import Callable

import torch
from torch import Tensor

RIDGE = 1e-14


def cholesky(matrix: Tensor) -> Tensor:
    """The factor of a normal matrix, which it changes. A singular one gets the least ridge that works."""
    diagonal = matrix.diagonal()
    floor = diagonal + 1e-6 * diagonal.mean() + 1e-300
    for ridge in RIDGE * 100.0 ** torch.arange(9):
        diagonal += ridge * floor
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if not failed:
            break
    return factor


def inverse(matrix: Tensor) -> Callable[[Tensor], Tensor]:
    factor = cholesky(matrix)

    def apply(rows: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(factor, rows.T, upper=False)
        return torch.linalg.solve_triangular(factor.T, half, upper=True).T

    return apply


def conjugate_gradients(
    multiply: Callable[[Tensor], Tensor], precondition: Callable[[Tensor], Tensor], target: Tensor
) -> tuple[Tensor, int]:
    """Each row's solution, to a hundredth, and the number of iterations."""
    solution, remainder = torch.zeros_like(target), target
    direction = precondition(remainder)
    size = first = (remainder * direction).sum(1, keepdim=True)
    for iteration in range(1, 61):  # noqa: B007
        image = multiply(direction)
        length = (size / (direction * image).sum(1, keepdim=True)).nan_to_num(0, 0, 0)
        solution, remainder = solution + length * direction, remainder - length * image
        preconditioned = precondition(remainder)
        size, previous = (remainder * preconditioned).sum(1, keepdim=True), size
        if not (size > 1e-4 * first).any():
            break
        direction = preconditioned + (size / previous).nan_to_num(0, 0, 0) * direction
    return solution, iteration
