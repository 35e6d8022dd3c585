"""Cases in the coordinates of POD modes, where an error has the same size but costs far less to find."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from opnet.data.cases import Observations
from opnet.fields import Points
from opnet.fit.regression.resampling import MOST_KRIGED, common_points, resample
from opnet.fit.regression.snapshots import Basis
from opnet.model.pod import PodTrunk
from opnet.numerics.pca import blocks


class Projection(NamedTuple):
    """The answer `coefficients @ modes + constant`, and the `values`, in the same orthogonal coordinates.

    The last coordinate is the size of the part of a case that no answer can reach. Each is a root mean
    square over the points.
    """

    modes: Tensor
    constant: Tensor
    values: Tensor


def can_project(cases: Observations) -> bool:
    """Whether every case is known everywhere: at shared points, or densely enough to interpolate."""
    return not cases.has_gaps and (cases.points.shared or cases.points.count > MOST_KRIGED)


def project(trunk: PodTrunk, values: Tensor, points: Points) -> Projection:
    if not points.shared:
        common = common_points(points)
        values, points = resample(points, values, common), common
    at_points = trunk.nodes.interpolate(trunk.modes, points.to(trunk.modes), (0,) * len(points.coords))
    span, triangle = torch.linalg.qr(torch.nn.functional.pad(at_points.cpu(), (0, 1), value=1).double())
    projected = []
    for rows in blocks(values):
        within = rows @ span
        beyond = rows.addmm_(within, span.T, alpha=-1).norm(dim=1, keepdim=True)
        projected.append(torch.cat([within, beyond], dim=1))
    root = math.sqrt(points.count)
    functions = torch.nn.functional.pad(triangle.T, (0, 1)) / root
    return Projection(functions[:-1], functions[-1], torch.cat(projected) / root)


def left_out(basis: Basis, cases: Observations) -> float:
    """The relative error that no branch can get below on these modes; 0 where it cannot be told."""
    if not can_project(cases):
        return 0.0
    centred = {name: own - basis.offsets[name] for name, own in cases.values.items()}
    parts = [project(basis.trunks[name], own, cases.points).values for name, own in centred.items()]
    # A case of zeros has no size to measure by.
    return float(torch.cat([part[:, -1] / part.norm(dim=1) for part in parts]).nan_to_num(0).mean())
