"""Cases that repeat another's inputs, exactly or nearly. A test on one says nothing about new inputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from opnet.data.cases import MOST_PARAMETERS, Observations

#: Near-copies lie at least this many times closer to each other than to any other case,
ISOLATION = 5
#: and so close that independent draws would do the same with at most this probability.
CHANCE = 1e-3
#: A cluster with over a fifth of all cases may be a regime of its own. It takes this isolation to be copies.
LARGE_SHARE, LARGE_ISOLATION = 0.2, 1000
#: Distances are taken in a random projection (Johnson and Lindenstrauss, 1984), so that a tree is quick.
DIMENSIONS = 8
#: A neighbour that is found may be further than the true one by this share, which spares most of the search.
SLACK = 1
#: The distances that are looked at in all, and at least for each case.
MOST_DISTANCES, FEWEST_NEIGHBOURS = 2**20, 8
BLOCK = 2**16


def group_rows(tables: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Number the rows that are equal in all tables alike, in the order in which they first come.

    Also, where each first comes. Rows are compared by their hashes, so that no table is copied.
    """
    return _numbered(_hashes(tables))


def distinct_cases(cases: Observations) -> np.ndarray:
    """A number for each case, counting from 0. Copies and near-copies share theirs."""
    if not cases.inputs:
        return np.zeros(len(cases), dtype=int)
    return _groups({name: [values.numpy()] for name, values in cases.inputs.items()})


def count_distinct(cases: Observations) -> int:
    return int(distinct_cases(cases).max()) + 1


def averaged(cases: Observations) -> Observations:
    """The mean of each case's copies, where they share their points. A missing value is passed over."""
    if not cases.points.shared:
        return cases
    groups = distinct_cases(cases)
    members = torch.from_numpy(groups.argsort()).split(np.bincount(groups).tolist())

    def means(arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: torch.stack([own[rows].nanmean(0) for rows in members]) for name, own in arrays.items()}

    return replace(cases, inputs=means(cases.inputs), values=means(cases.values))


def repeated_in(cases: Observations, others: Observations) -> np.ndarray:
    """Which of `cases` are copies or near-copies of one of `others`, in the lower of their two precisions."""
    if not cases.inputs:
        return np.ones(len(cases), dtype=bool)
    inputs = {}
    for name, values in cases.inputs.items():
        pair = [values.numpy(), others.inputs[name].numpy()]
        inputs[name] = [own.astype(min(part.dtype for part in pair), copy=False) for own in pair]
    groups = _groups(inputs)
    return np.isin(groups[: len(cases)], groups[len(cases) :])


def _groups(inputs: Mapping[str, Sequence[np.ndarray]]) -> np.ndarray:
    """`inputs` holds each input's values in one or more sets of cases, which are numbered as one."""
    exact, first = _numbered(np.concatenate([_hashes(part) for part in zip(*inputs.values(), strict=True)]))
    return _numbered(_clusters(_features(inputs)[first])[exact])[0]


def _numbered(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    _, first, group = np.unique(keys, return_index=True, return_inverse=True)
    return first.argsort().argsort()[group], np.sort(first)


def _hashes(tables: Sequence[np.ndarray]) -> np.ndarray:
    return np.fromiter(map(hash, zip(*map(_row_bytes, tables), strict=True)), np.int64)


def _row_bytes(table: np.ndarray) -> Iterator[bytes]:
    for block in _blocks(table):
        # Adding zero turns -0.0 into 0.0, so that equal rows have equal bytes.
        rows = np.add(block, 0.0, order="C")
        yield from rows.view(f"V{rows[0].nbytes}").ravel().tolist()


def _blocks(table: np.ndarray) -> Iterator[np.ndarray]:
    for block in np.array_split(table, min(len(table), 1 + table.size // BLOCK)):
        yield block.reshape(len(block), -1)


def _features(inputs: Mapping[str, Sequence[np.ndarray]]) -> np.ndarray:
    """(cases, a few numbers). Each parameter and each function has unit variance, whatever its units."""
    random, features = np.random.default_rng(0), []
    for parts in inputs.values():
        origin = parts[0][0].astype(float).ravel()
        is_function = len(origin) > MOST_PARAMETERS
        projection = random.normal(size=(len(origin), DIMENSIONS)) if is_function else np.eye(len(origin))
        values = np.concatenate([(block - origin) @ projection for part in parts for block in _blocks(part)])
        spread = np.sqrt(values.var(0).sum(keepdims=True)) if is_function else values.std(0)
        size = np.abs(origin).max() if is_function else np.abs(origin)
        rounding = 4 * np.finfo(parts[0].dtype).eps * size
        features.append((values - values.mean(0)) / np.where(spread > rounding, spread, np.inf))
    joined = np.hstack(features)
    if joined.shape[1] <= DIMENSIONS:
        return joined
    return joined @ random.normal(size=(joined.shape[1], DIMENSIONS))


def _clusters(features: np.ndarray) -> np.ndarray:
    """A label for each row. It is shared with its m nearest neighbours if the next is far further off.

    In d dimensions, m independent draws all fall within a share r of the distance to the next with the
    probability r**(d * m). So a dense sweep of a parameter has no clusters, however close its cases are.
    """
    from scipy.sparse import coo_array, csgraph
    from scipy.spatial import KDTree

    count = len(features)
    most = min(count // 2, max(FEWEST_NEIGHBOURS, MOST_DISTANCES // count))
    if most < 2:
        return np.arange(count)
    variances = np.linalg.eigvalsh(features.T @ features)
    dimensions = max(1, int((variances > 0.01 * variances.sum()).sum()))
    distances, neighbours = KDTree(features).query(features, most + 1, eps=SLACK)
    others = np.arange(1, most)
    needed = np.maximum(ISOLATION, CHANCE ** (-1 / (dimensions * others)))
    needed[(others + 1 > LARGE_SHARE * count) & (others > 1)] = LARGE_ISOLATION
    isolation = distances[:, 2:] / np.maximum(distances[:, 1:-1], 1e-100)
    isolation[isolation < needed] = 0
    reach = np.where(isolation.any(axis=1), others[isolation.argmax(axis=1)], 0)
    own, rank = np.nonzero(np.arange(most + 1) <= reach[:, None])
    links = coo_array((np.ones(len(own), dtype=bool), (own, neighbours[own, rank])), shape=(count, count))
    labels, first = _numbered(csgraph.connected_components(links, directed=False)[1])
    # Where copies are the rule, their clusters may be near-copies in turn.
    return _clusters(features[first])[labels] if 2 * len(first) <= count else labels
