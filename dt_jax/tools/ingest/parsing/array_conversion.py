"""Converts a source's arrays, which may still be on disk, to validated numeric arrays."""

import io
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from dt_jax.common.errors import UserError, translate_parse_errors
from dt_jax.common.flatten import Fields
from dt_jax.common.images import describe_image, get_image_shape, is_large_grid
from dt_jax.common.schema import TEXT, ActionField, Schema
from dt_jax.data.memory_limit import check_memory_limit
from dt_jax.tools.ingest.parsing.categories import TextColumn, Vocabulary
from dt_jax.tools.ingest.parsing.column_roles import Roles, get_field_names

_IMAGE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")  # how JPEG and PNG begin


def get_shape(values: Any) -> tuple[int, ...]:
    """Returns the shape without reading the values. A ragged list has that of its longest item."""
    if hasattr(values, "shape") and (values.dtype != object or len(values.shape) != 1):
        return tuple(values.shape)
    if isinstance(values, str | bytes) or not hasattr(values, "__len__"):
        return ()
    if isinstance(values, TextColumn) or not len(values) or not get_shape(next(iter(values))):
        return (len(values),)
    return (len(values), *get_shape(max(values, key=operator.length_hint)))


def _as_array(values: Any, name: str, vocabulary: Vocabulary | None) -> np.ndarray:
    """Returns numbers for each step: categories are encoded, images decoded, and None is NaN."""
    if not isinstance(values, TextColumn | list):
        values = np.asarray(values)
        values = values.tolist() if values.dtype == object and values.ndim else values
    if isinstance(values, list) and any(cell is None for cell in values):
        example = next((cell for cell in values if cell is not None), 0)
        if not isinstance(example, str | bytes):
            values = [np.full(np.shape(example), np.nan) if c is None else c for c in values]
    if not isinstance(values, TextColumn) and _are_encoded_images(values):
        return _decode_images(values, name)
    try:
        values = values if isinstance(values, TextColumn) else np.asarray(values)
    except ValueError as error:
        raise UserError(f"The steps of {name} differ in size.") from error
    is_text = isinstance(values, TextColumn) or values.dtype.kind in "OSU"
    if not is_text or get_shape(values)[1:] not in ((), (1,)) or not get_shape(values):
        return values
    text = TextColumn.from_values(values)
    is_categorical = vocabulary is not None and name in vocabulary.columns
    if (
        not is_categorical
        and (numbers := text.to_numbers(may_be_flags=vocabulary is None)) is not None
    ):
        return numbers
    if vocabulary is None:
        raise UserError(f"{name} hold text such as {text[0][:40]!r}, not numbers.")
    return vocabulary.encode(name, text)


def _are_encoded_images(values: Any) -> bool:
    shape = get_shape(values[:1] if isinstance(values, list) else values)
    first: Any = values[0] if shape and shape[0] else None
    is_row = isinstance(first, np.ndarray) and first.dtype.kind in "fiu" and first.ndim == 1
    if not (is_row or isinstance(first, bytes | np.void)):
        return False
    start = first[:4].tolist() if is_row else list(bytes(first)[:4])
    return (
        any(start[: len(signature)] == list(signature) for signature in _IMAGE_SIGNATURES)
        and len(bytes(first)) > 64
    )


def _decode_images(files: Sequence[Any], name: str) -> np.ndarray:
    """Decodes the bytes of one JPEG or PNG file per step, which may be followed by padding."""

    def decode(content: Any) -> np.ndarray:
        content = content.astype(np.uint8) if isinstance(content, np.ndarray) else content
        image = Image.open(io.BytesIO(bytes(content)), formats=("JPEG", "PNG"))
        return np.asarray(image if image.mode in ("L", "I;16") else image.convert("RGB"))

    with translate_parse_errors(f"JPEG or PNG ({name})"):
        check_memory_limit(len(files), len(files) * decode(files[0]).nbytes, is_image=True)
        return np.stack([decode(content) for content in files])


def as_vectors(
    values: Any, name: str, vocabulary: Vocabulary | None = None
) -> tuple[np.ndarray, Any]:
    """Returns floats [N, size], and the image shape or (). float64 and images keep their dtype."""
    values = _as_array(values, name, vocabulary)
    if values.ndim and values.size and (shape := get_image_shape(values[0])):
        return values.reshape(len(values), -1), shape
    if values.dtype.kind not in "fiub" or not values.ndim or not values.size:
        raise UserError(
            f"{name} are {values.dtype} of shape {list(values.shape)}, not numbers for each step."
        )
    if is_large_grid(values.shape[1:]):
        raise UserError(
            f"{name} are {values.dtype} of shape {list(values.shape)}. Images must be uint8, from "
            "0 to 255."
        )
    dtype = np.result_type(values, np.float32)
    return values.reshape(len(values), -1).astype(dtype, copy=False), ()


def as_column(values: Any, name: str) -> np.ndarray:
    """Returns floats [N] from numbers [N] or [N, 1]."""
    values = as_vectors(values, name)[0]
    if values.shape[1] != 1:
        raise UserError(f"{name} have {values.shape[1]} numbers a step; expected one.")
    return values[:, 0]


def join_columns(blocks: Mapping[str, np.ndarray]) -> np.ndarray:
    """Concatenates blocks [N, size] along their columns."""
    require_equal_rows({name: len(block) for name, block in blocks.items()})
    arrays = list(blocks.values())
    if len(arrays) == 1:
        return arrays[0]
    has_image = any(array.dtype == np.uint8 for array in arrays)
    dtype = np.float32 if has_image else np.result_type(*{array.dtype for array in arrays})
    joined = np.empty((len(arrays[0]), sum(array.shape[1] for array in arrays)), dtype)
    # One chunk of rows at a time stays in the cache while each column is written to it.
    chunk_rows = max((1 << 16) // joined.shape[1], 256)
    for start in range(0, len(joined), chunk_rows):
        rows = slice(start, start + chunk_rows)
        np.concatenate(
            [array[rows] for array in arrays], axis=1, out=joined[rows], casting="unsafe"
        )
    return joined


class VectorLayout(NamedTuple):
    """The fields of the observation and action vectors."""

    sizes: tuple[int, int]
    fields: Fields
    schema: Schema  # whose categories are not yet resolved
    image_shape: tuple[int, ...]

    def describe(self) -> str:
        vector = f"observations of size {self.sizes[0]}"
        return (
            (describe_image(self.image_shape) if self.image_shape else vector)
            + "".join(f", {name} {size}" for name, size in self.fields)
            + "".join(f", text in {name}" for name, _ in self.schema.categories)
            + f", actions of size {self.sizes[1]}"
            + "".join(f", {name} {size}" for name, size in self.schema.action_fields)
            + ", text in the actions" * self.schema.has_text_actions
        )


def read_vectors(
    arrays: dict[str, Any], roles: Roles, vocabulary: Vocabulary
) -> tuple[np.ndarray, np.ndarray, VectorLayout]:
    """Returns observations [N, O] and actions [N, A], and removes them from `arrays`."""
    values, role_fields, shapes = [], [], {}
    for role in ("observations", "actions"):
        columns, blocks = roles[role], {}
        for name in columns:
            blocks[name], shapes[name] = as_vectors(arrays.pop(name), name, vocabulary)
        values.append(join_columns(blocks))
        names = get_field_names(columns, role) or (
            columns if vocabulary.columns & set(columns) else []
        )
        role_fields.append(
            tuple(
                ActionField(name, block.shape[1:] * (block.shape[1] > 1))._replace(
                    dtype=TEXT if column in vocabulary.columns else "float32"
                )
                for name, (column, block) in zip(names, blocks.items(), strict=False)
            )
        )
    field_shapes = [shapes[name] for name in roles["observations"]]
    shape, observation_fields = (
        (field_shapes[0], ()) if values[0].dtype == np.uint8 else ((), role_fields[0])
    )
    images = tuple(
        (field.name, field_shape)
        for field, field_shape in zip(observation_fields, field_shapes, strict=False)
        if field_shape
    )
    texts = tuple((field.name, ()) for field in observation_fields if field.dtype == TEXT)
    fields = tuple((field.name, field.size) for field in observation_fields)
    sizes = values[0].shape[1], values[1].shape[1]
    return (
        values[0],
        values[1],
        VectorLayout(sizes, fields, Schema(texts, role_fields[1], images=images), shape),
    )


def require_equal_rows(counts: Mapping[str, int]) -> None:
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name} {count}" for name, count in list(counts.items())[:40])
        raise UserError(f"Its arrays differ in their number of rows: {listed}.")
