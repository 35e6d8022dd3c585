"""HDF5 and NetCDF files. Values that are kept in other files are never read."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from opnet.data.arrays import Stored, library, refused
from opnet.errors import UserError

COMPLEX_FIELDS = [("real", "imag"), ("re", "im"), ("r", "i")]
REAL_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")
#: Solvers count from the year 0 or 1 where their time is no date.
NO_DATE = ("0-", "1-", "0000-", "0001-")


def read_hdf5(file: Path) -> Iterator[Stored]:
    with h5py.File(file) as store:
        nodes, faults = _datasets(store, file)
        for key, fault in faults.items():
            yield refused(key.replace("/", "."), file, fault)
        for key, node in nodes.items():
            is_complex = node.dtype.kind == "c" or node.dtype.names in COMPLEX_FIELDS
            for column in [None] if is_complex else node.dtype.names or [None]:
                kind = node.dtype[column] if column else node.dtype
                name = f"{key}.{column}" if column else key
                fetch, shape = partial(_values, file, node.name, column), node.shape + kind.shape
                yield Stored(name.replace("/", "."), file, shape, kind.base.itemsize, fetch, is_complex)


def require_self_contained(file: Path) -> None:
    """Before another library opens a format that is built on HDF5."""
    if h5py.is_hdf5(file):
        with h5py.File(file) as store:
            faults = _datasets(store, file)[1]
        if faults:
            raise next(iter(faults.values()))


def _datasets(store: h5py.File, file: Path) -> tuple[dict[str, h5py.Dataset], dict[str, UserError]]:
    """Those that the file holds itself, and what is wrong with each of the others."""
    keys: list[str] = []
    store.visit_links(keys.append)
    links = {key: store.get(key, getlink=True) for key in keys}
    elsewhere = {key: link.filename for key, link in links.items() if isinstance(link, h5py.ExternalLink)}
    # A soft link may lead through an external one.
    safe = h5py.HardLink if elsewhere else h5py.HardLink | h5py.SoftLink
    found = {key: store.get(key) for key, link in links.items() if isinstance(link, safe)}
    nodes = {
        key: own for key, own in found.items() if isinstance(own, h5py.Dataset) and own.shape is not None
    }
    plain = {own.name for own in nodes.values() if not (own.is_virtual or own.external)}
    for key, node in nodes.items():
        if node.external:
            elsewhere[key] = node.external[0][0]
        for source in node.virtual_sources() if node.is_virtual else []:
            if source.file_name != "." or f"/{source.dset_name.lstrip('/')}" not in plain:
                elsewhere[key] = f"{source.file_name}:{source.dset_name}"
    faults = {
        key: UserError(
            f"'{key}' in {file} only points to its values, in {place}, and opnet does not follow a file to "
            "other places. Copy the values into the file."
        )
        for key, place in elsewhere.items()
    }
    return {key: node for key, node in nodes.items() if key not in faults}, faults


def _values(file: Path, key: str, column: str | None) -> np.ndarray:
    with h5py.File(file) as store:
        node = store[key]
        _require_filters(node, file)
        values = np.asarray(node.fields(column)[()] if column else node[()])
        if values.dtype.names in COMPLEX_FIELDS:
            return values[values.dtype.names[0]] + 1j * values[values.dtype.names[1]]
        return _unpacked(values, node.attrs)


def _require_filters(node: h5py.Dataset, file: Path) -> None:
    properties = node.id.get_create_plist()
    for code, *_ in map(properties.get_filter, range(properties.get_nfilters())):
        what = f"'{node.name}' in {file}, which is packed by the HDF5 filter {code}"
        if not h5py.h5z.filter_avail(code):
            library("hdf5plugin", "hdf5", f"{what},")
        if not h5py.h5z.filter_avail(code):
            raise UserError(f"No plugin is installed for {what}. Save it with gzip, or uncompressed.")


def _unpacked(values: np.ndarray, attributes: Any) -> np.ndarray:
    """By the CF conventions: NaN for a fill value, and the others scaled and shifted."""
    fills = [np.ravel(attributes[key]) for key in ("_FillValue", "missing_value") if key in attributes]
    packed = "scale_factor" in attributes or "add_offset" in attributes
    if values.dtype.kind not in "iuf" or not (fills or packed):
        return values
    missing = np.isin(values, np.concatenate([[], *fills]).astype(values.dtype))
    values = values if values.dtype.kind == "f" else values.astype(float)
    values *= np.ravel(attributes.get("scale_factor", 1))[0]
    values += np.ravel(attributes.get("add_offset", 0))[0]
    values[missing] = np.nan
    return values


def read_netcdf(file: Path) -> Iterator[Stored]:
    netcdf = library("netCDF4", "netcdf", file)
    require_self_contained(file)

    def opened() -> Any:
        return netcdf.Dataset(file.absolute(), auto_complex=True)

    def fetch(key: str) -> np.ndarray:
        with opened() as store:
            variable = store[key]
            values = variable[...]
            if np.ma.is_masked(values) and values.dtype.kind in "iufc":
                values = values if values.dtype.kind in "fc" else values.astype(float)
                values.data[values.mask] = np.nan
            units = str(getattr(variable, "units", ""))
            dated = " since " in units and not units.partition(" since ")[2].startswith(NO_DATE)
            if not dated or (calendar := getattr(variable, "calendar", "standard")) not in REAL_CALENDARS:
                return np.asarray(values)
            epoch, next_day = netcdf.date2num([datetime(1970, 1, 1), datetime(1970, 1, 2)], units, calendar)
            return (np.asarray(values, float) - epoch) * round(86400 / (next_day - epoch), 9)

    with opened() as store:
        groups, size = [store], 0
        for group in groups:
            groups += group.groups.values()
            for name, variable in group.variables.items():
                key, kind = f"{group.path}/{name}".lstrip("/"), np.dtype(variable.dtype)
                size += variable.size * kind.itemsize
                shape, read = variable.shape, partial(fetch, key)
                dims = variable.dimensions[: len(shape)]
                yield Stored(key.replace("/", "."), file, shape, kind.itemsize, read, kind.kind == "c", dims)
        # The classic format reads zeros past the end of a file.
        if store.data_model.startswith("NETCDF3") and size > file.stat().st_size:
            raise EOFError(f"its variables take {size:,} bytes")
