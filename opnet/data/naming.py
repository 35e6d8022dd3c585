"""Which stored array is which input, output or coordinate."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from opnet.data.arrays import STORE_LESS, Arrays, Stored, squeezed
from opnet.data.cases import MESH_AXIS, Signature, start_name
from opnet.data.headers import (
    in_trained_order,
    require_named_positions,
    settle_first_lines,
    without_coordinates,
)
from opnet.data.names import in_parts, last_part, split_parts
from opnet.data.per_run import gather
from opnet.errors import UserError, suggest
from opnet.memory import require_memory

#: Names for coordinates that have none; the second set serves where an input or output is called x or y.
LETTERS, OTHER_LETTERS = "xyzt", "rsqp"
MOST_COORDINATES = 4

Names = dict[str, str]
"""The name of each array in the file, by the name that the operator gives it."""


@dataclass(frozen=True)
class Naming:
    """The arrays by the names that the operator gives them.

    `axes` holds the stated order of some arrays' axes. `signature` is known for a problem file and for
    test data. `coords` lacks any coordinate that has no array. `sources` are the arrays' names in the
    file. Training data must leave no doubt about its layout; later files follow it where theirs is in doubt.
    `starts` are the outputs whose first time is an input that the file has no array for.
    """

    arrays: Arrays
    inputs: dict[str, Stored]
    outputs: dict[str, Stored]
    coords: dict[str, Stored]
    axes: dict[str, list[str]]
    signature: Signature | None
    sources: Names
    training: bool
    starts: list[str]

    @property
    def output(self) -> Stored:
        """The first, whose layout the others share."""
        return next(iter(self.outputs.values()))

    @property
    def used(self) -> dict[str, Stored]:
        return self.inputs | self.outputs | self.coords

    def stated_axes(self, name: str) -> list[str]:
        """The labels that data.axes gives to an array's axes longer than 1, if any."""
        array, labels = self.used[name], self.axes.get(name, [])
        if len(labels) == len(array.shape):
            return [label for label, size in zip(labels, array.shape, strict=True) if size != 1]
        if labels and len(labels) != len(squeezed(array.shape)):
            raise UserError(
                f"data.axes gives {len(labels)} axes, {labels}, but {array} has shape {array.shape}."
            )
        return labels

    def coordinate_names(self, columns: Mapping[str, int]) -> dict[str, list[str]]:
        """A name for each array's columns: its own if it has one column, and else x, y, z."""
        own = {name for name, count in columns.items() if count == 1 and name.isidentifier()}
        free = self._free_names(sum(columns.values()), own)
        # A table's header may say which column is which.
        known = {name: [name] for name in free} | (self.signature.stored_as if self.signature else {})
        by_title = {title.lower(): held[0] for title, held in known.items() if len(held) == 1}
        titled = {}
        for name, array in self.coords.items():
            for index, title in enumerate(array.columns):
                if name not in own and (letter := by_title.get(title.lower())) in free:
                    titled[name, index] = letter
                    free.remove(letter)
        by_array = {
            name: [name] if name in own else [titled.get((name, k)) or free.pop(0) for k in range(count)]
            for name, count in columns.items()
        }
        names = [name for listed in by_array.values() for name in listed]
        if len(names) > MOST_COORDINATES:
            raise UserError(
                f"{self.arrays.path} has {len(names)} coordinates ({', '.join(names)}); the most is "
                f"{MOST_COORDINATES}. Name the coordinate arrays with data.coords."
            )
        return by_array

    def _free_names(self, count: int, own: set[str]) -> list[str]:
        taken = {*self.inputs, *self.outputs}
        letters = OTHER_LETTERS if taken & set(LETTERS[:count]) else LETTERS
        names = [*(self.signature.domain if self.signature else ()), *letters]
        names += [f"x{index}" for index in range(1, count + 1)]
        return [name for name in dict.fromkeys(names) if name not in own | taken]


def name_arrays(
    arrays: Arrays,
    settings: Mapping[str, Any],
    signature: Signature | None,
    training: bool,
    spare: Arrays | None = None,
) -> Naming:
    """Follow data.inputs, data.outputs and data.coords, or else the signature's own names.

    Coordinates that `arrays` lacks are looked for in `spare`.
    """
    inputs, outputs, coords = (_names(settings, key) for key in ("inputs", "outputs", "coords"))
    if signature is None:
        if not outputs:
            raise no_names(arrays)
        arrays = gather(arrays, list(outputs.values()), inputs.values(), coords.values())
    else:
        given = {name: split_parts(name)[0] for name in signature.sensors} | inputs
        keys = list(outputs.values()) or signature.outputs
        arrays = gather(arrays, keys, given.values(), [*coords.values(), *signature.domain])
    inputs, outputs = (_with_complex_parts(arrays, names, signature) for names in (inputs, outputs))
    if signature is not None:
        inputs, outputs, coords = _with_own_names(arrays, signature, inputs, outputs, coords)
    starts: list[str] = []
    if signature is None and not inputs:
        starts = list(outputs)
    elif signature is None or "t" in signature.domain:
        inputs, starts = _without_starts(arrays, inputs, outputs)
    if signature is not None:
        for key, wanted in (("outputs", outputs), ("inputs", inputs)):
            if absent := [name for name, source in wanted.items() if source == name and name not in arrays]:
                raise unnamed(arrays, key, absent[0])
    if clash := (inputs.keys() & outputs.keys()) | (coords.keys() & {*inputs, *outputs}):
        raise UserError(f"'{min(clash)}' is named in two of data.inputs, data.outputs and data.coords.")

    values = {name: arrays.find(source) for name, source in outputs.items()}
    first = next(iter(values.values()))
    found = {name: arrays.find(source, first) for name, source in inputs.items()}
    if first.cells and not any(own.cells for source in coords.values() for own in arrays.matches(source)):
        coords = {axis: axis for axis in "xyz" if axis in arrays} | coords  # A mesh has its own.
    where = {
        name: (spare if spare and source not in arrays else arrays).find(source, first)
        for name, source in coords.items()
    }
    axes = _axes_by_dims(found, values, where)
    axes |= _axes_setting(settings.get("axes"), [*inputs, *outputs, *coords], list(outputs))
    naming = Naming(arrays, found, values, where, axes, signature, inputs | coords, training, starts)
    require_memory(sum(own.bytes for own in naming.used.values()), f"The arrays of {arrays.path}", STORE_LESS)
    return _with_settled_tables(naming)


def _with_own_names(
    arrays: Arrays, signature: Signature, inputs: Names, outputs: Names, coords: Names
) -> tuple[Names, Names, Names]:
    """What the settings leave out is looked for under the signature's names."""
    taken = {*signature.sensors, *signature.domain, *signature.outputs}

    def present(names: Iterable[str]) -> Names:
        return {name: name for name in names if name in arrays and not is_another(arrays, name, taken)}

    if not (inputs and outputs) and set(coords) <= set(signature.domain):
        coords = coords | present(name for name in signature.domain if name not in coords)
    if not inputs or set(inputs) < set(signature.sensors):
        inputs = {name: inputs.get(name, name) for name in signature.sensors}
    return inputs, outputs or present(signature.outputs) or {name: name for name in signature.outputs}, coords


def _with_settled_tables(naming: Naming) -> Naming:
    """Whole tables without their columns or first lines of positions, and in the order of training."""
    arrays, coords = naming.arrays, list(naming.coords.values())
    sources = [naming.sources[name] for name in naming.coords]
    tables = naming.inputs | naming.outputs
    tables = {name: without_coordinates(array, arrays, sources) for name, array in tables.items()}
    tables = settle_first_lines(tables, coords)
    if signature := naming.signature:
        tables = {name: in_trained_order(name, array, arrays, signature) for name, array in tables.items()}
    inputs, outputs = ({name: tables[name] for name in names} for names in (naming.inputs, naming.outputs))
    for array in outputs.values():
        require_named_positions(array, coords)
    return replace(naming, inputs=inputs, outputs=outputs)


def _with_complex_parts(arrays: Arrays, names: Names, signature: Signature | None) -> Names:
    """With u.re and u.im in place of a complex u. A real u is one, if it was in training."""
    known = [*signature.sensors, *signature.outputs] if signature else []
    parts: Names = {}
    for name, source in names.items():
        is_complex = any(array.is_complex for array in arrays.matches(source))
        is_apart = source not in arrays and f"{source}.re" in arrays
        if is_complex or is_apart or f"{name}.re" in known:
            parts |= {f"{name}.{part}": f"{source}.{part}" for part in ("re", "im")}
        else:
            parts[name] = source
    return parts


def _axes_by_dims(
    inputs: dict[str, Stored], outputs: dict[str, Stored], coords: dict[str, Stored]
) -> dict[str, list[str]]:
    """What data.axes would say, where the file names its axes as NetCDF does."""
    if not coords or not all(array.dims for array in (outputs | coords).values()):
        return {}
    roles: dict[str, str] = {}
    for name, array in coords.items():
        for dim in array.dims:
            roles[dim] = name if len(array.dims) == 1 and dim not in roles else MESH_AXIS
    first = next(iter(outputs.values()))
    long = [dim for dim, size in zip(first.dims, first.shape, strict=True) if size > 1]
    cases = [dim for dim in long if all(dim in array.dims for array in inputs.values() if array.dims)]
    # Cases may have points of their own, but a coordinate does not run along them alone.
    cases = [dim for dim in cases if not any(tuple(array.dims) == (dim,) for array in coords.values())]
    if not cases:
        return {}
    roles[next((dim for dim in cases if dim not in roles), cases[0])] = "case"
    named = {name: array for name, array in (inputs | outputs).items() if array.dims}
    return {name: [roles.get(dim, dim) for dim in array.dims] for name, array in named.items()}


def _without_starts(arrays: Arrays, inputs: Names, outputs: Names) -> tuple[Names, list[str]]:
    """The inputs that have to be in the file, and the outputs whose first times are the others."""
    starts, left = [], dict(inputs)
    for output in outputs:
        start = start_name(output)
        own = [name for name in inputs if split_parts(name)[0] == split_parts(start)[0]]
        if own and not any(inputs[name] != name or name in arrays for name in own):
            starts.append(output)
            left = {name: source for name, source in left.items() if name not in own}
    return left, starts


def no_names(arrays: Arrays) -> UserError:
    return UserError(
        f"Say which arrays of {arrays.path} to use, as in data.inputs=[a] data.outputs=[u] "
        f"data.coords=[x,t]. Only with a coordinate t may the inputs be left out.\n{arrays.listing()}"
    )


def unnamed(arrays: Arrays, key: str, name: str) -> UserError:
    return UserError(
        f"{arrays.path} has no array or column '{name}'. Add it, or say what it is called there, as in "
        f"'data.{key}={{{name}:NAME}}'.\n{arrays.listing()}"
    )


def is_another(arrays: Arrays, name: str, taken: set[str]) -> bool:
    """Whether `name` is found only in another letter case, which is itself one of the names `taken`."""
    return name in arrays and last_part(arrays.matches(name)[0].name) in taken - {name}


def _names(settings: Mapping[str, Any], key: str) -> Names:
    """A name, a list of names, or {name: array} to rename."""
    given = settings.get(key)
    if isinstance(given, Mapping):
        return {str(name): str(source) for name, source in given.items()}
    listed = given if isinstance(given, list | tuple) else [given]
    return {str(name): str(name) for name in listed if name is not None}


def _axes_setting(given: Any, known: list[str], outputs: list[str]) -> dict[str, list[str]]:
    if given is None:
        return {}
    by_array = given if isinstance(given, Mapping) else dict.fromkeys(outputs, given)
    by_array = {part: labels for name, labels in by_array.items() for part in in_parts([name], known)}
    for name, labels in by_array.items():
        if name not in known:
            raise UserError(f"data.axes names '{name}', which is not an array in use. {suggest(name, known)}")
        if not isinstance(labels, list | tuple):
            raise UserError(
                "data.axes lists the outputs' axes in their stored order, as in data.axes=[x,t,case], "
                "or each array's, as in 'data.axes={u:[t,x,case],a:[x,case]}'."
            )
    return {
        name: ["case" if str(label).lower() in ("case", "cases") else str(label) for label in labels]
        for name, labels in by_array.items()
    }
