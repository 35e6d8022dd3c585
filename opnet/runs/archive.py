"""Files of tensors and plain values: versioned, checked for damage, and never executed."""

from __future__ import annotations

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opnet.errors import UserError
from opnet.files import write_atomically

FORMAT = 2


class Damaged(UserError):
    """A file that is missing or is no longer what was written."""


def write_archive(path: Path, content: dict[str, Any], keep_old_as: Path | None = None) -> None:
    # Through memory, because torch reports a full disk as an unexpected position in a stream.
    buffer = io.BytesIO()
    torch.save({"format": FORMAT, **_storable(content)}, buffer)
    write_atomically(path, buffer.getbuffer(), keep_old_as)


def read_archive(path: Path) -> dict[str, Any]:
    if not is_intact(path):
        raise Damaged(f"{path} is {'damaged' if path.exists() else 'missing'}.")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} holds more than tensors and plain values, so opnet will not open it."
        ) from error
    except (RuntimeError, ValueError) as error:
        raise Damaged(f"{path} is damaged.") from error
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise UserError(f"{path} was not written by opnet: it has no format version.")
    if content["format"] > FORMAT:
        raise UserError(
            f"{path} has format {content['format']}, and this opnet reads up to format {FORMAT}. "
            "Upgrade opnet to open it."
        )
    return content


def is_intact(path: Path) -> bool:
    """Whether every record matches its checksum. torch writes these, but loads without looking at them."""
    try:
        with zipfile.ZipFile(path) as archive:
            # torch writes no attributes, and reads a record that is marked as a folder as noise.
            return archive.testzip() is None and not any(r.external_attr for r in archive.infolist())
    except PermissionError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception:  # zipfile raises nearly anything, depending on which byte is wrong.
        return False


def _storable(value: Any) -> Any:
    """The same value in the types that `weights_only` loads."""
    if isinstance(value, dict):
        return {key: _storable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_storable(item) for item in value]
    if isinstance(value, tuple):
        return tuple(_storable(item) for item in value)
    if isinstance(value, np.ndarray):
        return torch.tensor(value)
    if isinstance(value, Tensor):
        # Saving a view would save everything that it is a view of.
        return value.detach().clone() if value.untyped_storage().nbytes() > value.nbytes else value.detach()
    return value.item() if isinstance(value, np.generic) else value
