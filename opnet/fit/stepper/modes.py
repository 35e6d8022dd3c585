"""What all steps on one record share: the POD basis of its frames, its inputs' roles, and the operator."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import replace

import torch
from torch import Tensor

from opnet.data.cases import Observations, Signature
from opnet.fields import Field
from opnet.fit.regression.encoding import Encoding, encode
from opnet.fit.regression.snapshots import fixed_basis
from opnet.fit.stepper.forcing import Forcing, WindowEncoder
from opnet.fit.stepper.frames import BLOCK, Frames
from opnet.fit.stepper.windows import until
from opnet.model.frames import SLOTS, FrameOperator, FrameTrunk
from opnet.model.nodes import Lattice
from opnet.model.stepper import Rollout
from opnet.model.steps import Channels
from opnet.numerics.subsample import subsample
from opnet.problem.expression import Reading, to_plain

#: A basis is taken from so many frames, or states. Fewer are taken if they are large.
MOST_STATES, FEWEST_STATES = 1024, 128
#: A closed-form step learns from cases with about so many frames in all, and from at least so many cases.
MOST_FRAMES, FEWEST_CASES = 2**14, 32


class Modes:
    """The POD basis of some frames, and what is known of each window."""

    def __init__(self, frames: Frames, signature: Signature) -> None:
        wanted = min(MOST_FRAMES // len(frames), 8 * BLOCK // frames.index.numel())
        frames = replace(
            frames, cases=frames.cases.take(subsample(len(frames.cases), max(FEWEST_CASES, wanted)))
        )
        self.frames, self.signature, some = frames, signature, frames.some(4 * BLOCK)
        most = min(MOST_STATES, max(FEWEST_STATES, 2 * BLOCK // frames.space.count))
        rows = {}
        for name in signature.outputs:
            own = frames.values(name, some).flatten(0, 1)
            own = own[~own.isnan().all(1)]
            rows[name] = own[subsample(len(own), most)].view(-1, *frames.space.shape or (1,))
        unused = encode({"case": some.double()}, Signature({}, {"case": {}}, []))  # it serves absent outputs
        self.basis = fixed_basis(Observations({}, frames.space, rows), unused, None)
        self.vectors = {name: trunk.modes for name, trunk in self.basis.trunks.items()}
        self.nodes = next(iter(self.basis.trunks.values())).nodes
        if frames.space.grid:
            self.nodes = Lattice(frames.space.coords, SLOTS)
        self.forced = [name for name, sensors in signature.sensors.items() if "t" in sensors]
        starts = [name for name, _ in frames.starts.values()]
        self.steady = [name for name in signature.sensors if name not in (*self.forced, *starts)]
        self.inputs = {name: own.double() for name, own in frames.cases.inputs.items()}
        #: One run without inputs is only continued, so its steps can start from the recorded states.
        self.continued = len(frames.cases) == 1 and not self.inputs
        self.coefficients, self.noise = self.of(frames), frames.noise()

    def of(self, frames: Frames) -> Tensor:
        """(cases, frames, the modes of all outputs)."""
        offsets, scales = self.basis.offsets, self.basis.scales
        parts = [
            frames.coefficients(name, own, offsets[name], scales[name]) for name, own in self.vectors.items()
        ]
        return torch.cat(parts, dim=2)

    def encoding(self, names: list[str]) -> Encoding:
        return encode({name: self.frames.cases.inputs[name] for name in names}, self.signature)

    def encoding_until(self, time: float) -> Encoding:
        """Of all inputs, with each forcing read no further than the first sensor at or after this time."""
        inputs = dict(self.frames.cases.inputs)
        for name in self.forced:
            sensors = self.signature.sensors[name]
            later = torch.arange(bisect_left(sensors["t"], time), len(sensors["t"]))[1:]
            inputs[name] = inputs[name].index_fill(1 + list(sensors).index("t"), later, 0)
        return encode(inputs, self.signature)

    def start_fields(self) -> Channels:
        """The inputs that are the first frame, scaled as the outputs are."""
        starts, offsets, scales = self.frames.starts, self.basis.offsets, self.basis.scales
        scalings = {name: [offsets[output], scales[output]] for output, (name, _) in starts.items()}
        return Channels(dict(starts.values()), scalings, None, self.frames.space.count)

    def forcing(self, delays: int) -> Forcing:
        """Each input over time, from a state's first frame to the next state's last."""
        frames, axes = self.frames, len(self.signature.domain)
        sensors = {name: self.signature.sensors[name] for name in self.forced}
        readings = [to_plain(Reading(Field(name, (0,) * axes), (None,) * axes)) for name in sensors]
        starts = frames.start + frames.width * torch.arange(len(frames), dtype=torch.float64)
        return Forcing(readings, sensors, frames.time, starts, delays * frames.width)

    def operator(
        self, encoder: WindowEncoder, rollout: Rollout, each: int = 1, on_nodes: bool = False
    ) -> FrameOperator:
        """`rollout` gives `each` frames a window: coefficients of the modes, or else values `on_nodes`."""
        frames, trunks, first = self.frames, {}, 0
        counts = [own.shape[0 if on_nodes else 1] for own in self.vectors.values()]
        for (name, own), count in zip(self.vectors.items(), counts, strict=True):
            place = first, count, sum(counts), frames.time, frames.start, frames.width
            trunks[name] = FrameTrunk(self.nodes, None if on_nodes else own, *place, each)
            first += count
        scalings = self.basis.offsets, self.basis.scales
        return until(FrameOperator(encoder, rollout, trunks, *scalings, frames.end), frames.end)
