"""Dict and Tuple observations as flat vectors with named fields."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from dt_jax.common.errors import UserError

Fields = tuple[tuple[str, int], ...]  # names and sizes, in order; () for a plain vector


def iterate_leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yields pairs such as ("goal/position", value), with the keys sorted."""
    if isinstance(tree, Mapping):
        children = sorted(((str(key), value) for key, value in tree.items()), key=lambda kv: kv[0])
    elif isinstance(tree, tuple):
        children = [(str(index), value) for index, value in enumerate(tree)]
    else:
        yield path, tree
        return
    for name, child in children:
        yield from iterate_leaves(child, _join_path(path, name))


def as_vector(observation: Any, fields: Fields = ()) -> np.ndarray:
    """Flattens one observation to [O]. Of a dict, it takes `fields`, in their order."""
    if not isinstance(observation, Mapping | tuple):
        return np.ravel(observation)
    vectors = {name: np.ravel(value) for name, value in iterate_leaves(observation)}
    if fields and isinstance(observation, Mapping):
        sizes = {name: len(vector) for name, vector in vectors.items()}
        if not sizes.items() >= dict(fields).items():
            raise UserError(
                f"The observation has the fields {describe_fields(tuple(sizes.items()))}; expected "
                f"{describe_fields(fields)}."
            )
        vectors = {name: vectors[name] for name, _ in fields}
    return np.concatenate(list(vectors.values()))


def split_batch(batch: Any) -> list[Any]:
    """Splits a vector environment's dict or tuple of arrays [N, ...] into N observations."""
    arrays = {name: np.atleast_1d(values) for name, values in iterate_leaves(batch)}
    if len(counts := {len(values) for values in arrays.values()}) != 1:
        raise UserError(
            f"The fields of the observations differ in their number of rows: {sorted(counts)}."
        )
    rows = list(zip(*arrays.values(), strict=True))
    return (
        [dict(zip(arrays, row, strict=True)) for row in rows]
        if isinstance(batch, Mapping)
        else rows
    )


def split_vectors(vectors: np.ndarray, example: Any) -> Any:
    """Inverts `as_vector` for N rows: returns the structure of `example`, with leaves [N, ...]."""
    arrays = split_by_field(
        vectors, tuple((name, np.size(value)) for name, value in iterate_leaves(example))
    )

    def build_node(node: Any, path: str) -> Any:
        if isinstance(node, Mapping):
            return {key: build_node(child, _join_path(path, key)) for key, child in node.items()}
        if isinstance(node, tuple):
            return tuple(
                build_node(child, _join_path(path, index)) for index, child in enumerate(node)
            )
        return arrays[path].reshape(-1, *np.shape(node)).astype(np.asarray(node).dtype)

    return build_node(example, "")


def _join_path(path: str, key: Any) -> str:
    return f"{path}/{key}" if path else str(key)


def list_column_fields(fields: Fields) -> list[str]:
    """Returns the field name of each column."""
    return [name for name, size in fields for _ in range(size)]


def split_by_field(vectors: np.ndarray, fields: Fields) -> dict[str, np.ndarray]:
    """Returns each field's columns of `vectors` [N, O]."""
    edges = np.cumsum([size for _, size in fields], dtype=int)
    return dict(zip(dict(fields), np.split(vectors, edges, axis=1), strict=False))


def list_column_labels(fields: Fields, size: int) -> list[str]:
    """Returns a label for each of an observation's `size` columns."""
    return [
        name if count == 1 and name else f"{name}[{index}]"
        for name, count in fields or (("", size),)
        for index in range(count)
    ]


def describe_fields(fields: Fields) -> str:
    return ", ".join(name if size == 1 else f"{name} ({size})" for name, size in fields)
