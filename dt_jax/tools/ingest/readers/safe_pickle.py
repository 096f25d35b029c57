"""Pickles of arrays and plain containers, read without running any code that they name.

Not even NumPy's own constructors see the file: they can be made to treat its bytes as pointers.
"""

import collections
import pickle
from typing import IO, Any

import numpy as np

from dt_jax.common.errors import UserError


class _Type:
    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if self.dtype.kind in "fiuU":
            self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    def __init__(self, *_: Any) -> None:
        self.values: Any = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, array_type, is_fortran, content = state[-4:]
        self.values = _from_bytes(content, array_type, shape, "F" if is_fortran else "C")


def _from_bytes(content: Any, array_type: _Type, shape: Any, order: Any, axes: Any = None) -> Any:
    if array_type.dtype.kind not in "fiubSU":  # objects come as a list; nothing else is of use
        return content if isinstance(content, list) else None
    values = np.frombuffer(content, array_type.dtype).reshape(shape, order="C" if axes else order)
    return values.transpose(axes) if axes else values


_SAFE_GLOBALS = {
    ("numpy", "dtype"): _Type,
    ("numpy", "ndarray"): _Array,
    ("numpy", "_reconstruct"): _Array,
    ("numpy", "_frombuffer"): _from_bytes,
    ("numpy", "scalar"): lambda array_type, content: _from_bytes(content, array_type, (), "C"),
    ("_codecs", "encode"): lambda text, _: text.encode("latin-1"),
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("collections", "defaultdict"): lambda *_: {},
    ("builtins", "list"): list,
}


_STABLE_BASELINES = """\
It is a Stable-Baselines3 buffer, which cannot be opened without running code. \
If you trust it, convert it in Python, with pickle and numpy as np imported:
  b = pickle.load(open("buffer.pkl", "rb")); b.terminals = b.dones * (1 - b.timeouts)
  s = b.action_space  # a Box's actions are stored rescaled to [-1, 1]
  if hasattr(s, "low"): b.actions = s.low + (b.actions + 1) / 2 * (s.high - s.low)
  rows = lambda x: np.concatenate(np.roll(x[: b.size()], -b.pos, 0).swapaxes(0, 1))
  np.savez("buffer.npz", **{k: rows(getattr(b, k)) for k in \
"observations next_observations actions rewards terminals".split()})"""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if replacement := _SAFE_GLOBALS.get((module.partition(".")[0], name)):
            return replacement
        if module.startswith(("stable_baselines3", "sb3_contrib")):
            raise UserError(_STABLE_BASELINES)
        raise UserError(
            f"It would run {module[:60]}.{name[:60]}. Only lists, dicts, numbers and NumPy arrays "
            "are read from a pickle."
        )


def _unwrap_arrays(value: Any) -> Any:
    if isinstance(value, _Array):
        return _unwrap_arrays(value.values)
    if isinstance(value, dict):
        return {key: _unwrap_arrays(item) for key, item in value.items()}
    return type(value)(map(_unwrap_arrays, value)) if isinstance(value, list | tuple) else value


def load_safely(file: IO[bytes]) -> Any:
    return _unwrap_arrays(_Unpickler(file).load())
