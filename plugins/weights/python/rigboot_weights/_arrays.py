"""Finds the memory of NumPy arrays and PyTorch tensors, without importing either library."""

import math
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

# Maps the name that both libraries give a type to its name in safetensors and its size in bytes.
_TYPES = {
    "bool": ("BOOL", 1),
    "uint8": ("U8", 1),
    "int8": ("I8", 1),
    "uint16": ("U16", 2),
    "int16": ("I16", 2),
    "uint32": ("U32", 4),
    "int32": ("I32", 4),
    "uint64": ("U64", 8),
    "int64": ("I64", 8),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "float8_e8m0fnu": ("F8_E8M0", 1),
    "float8_e4m3fnuz": ("F8_E4M3FNUZ", 1),
    "float8_e5m2fnuz": ("F8_E5M2FNUZ", 1),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "float32": ("F32", 4),
    "float64": ("F64", 8),
}
_SIZES = dict(_TYPES.values())


class Array(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    address: int
    owner: object

    def description(self) -> tuple[str, str, tuple[int, ...]]:
        return self.name, self.dtype, self.shape


def _find(name: str, value: Any, *, to_write: bool) -> Array:
    if hasattr(value, "data_ptr"):
        if hasattr(value, "to_local"):
            raise TypeError(f"tensor {name!r} is a DTensor; register its to_local()")
        if value.device.type != "cpu":
            raise ValueError(f"tensor {name!r} is on {value.device}; register a copy on the CPU")
        is_contiguous, address = value.is_contiguous(), value.data_ptr()
        # The tensor may later be given other storage, and the registered storage must outlast that.
        owner = value.untyped_storage()
        end = (value.storage_offset() + value.numel()) * value.element_size()
        if is_contiguous and value.numel() and end > owner.nbytes():
            raise ValueError(f"tensor {name!r} has lost its storage")
    elif hasattr(value, "__array_interface__") and hasattr(value, "flags"):
        address, is_read_only = value.__array_interface__["data"]
        if to_write and (is_read_only or not value.flags.writeable):
            raise ValueError(f"tensor {name!r} is read-only")
        if not value.shape and not hasattr(value, "__setitem__"):
            raise TypeError(f"tensor {name!r} is a NumPy scalar; make it an array")
        is_contiguous, owner = value.flags.c_contiguous, value
    else:
        raise TypeError(f"tensor {name!r} is neither a NumPy array nor a PyTorch tensor")
    if not is_contiguous:
        raise ValueError(f"tensor {name!r} is not contiguous in row-major order")
    known = _TYPES.get(str(value.dtype).removeprefix("torch."))
    if known is None:
        raise TypeError(f"tensor {name!r} has the type {value.dtype}, which cannot be sent")
    return Array(name, known[0], tuple(value.shape), address, owner)


class Arrays:
    """Tensors as they were when they were registered."""

    def __init__(self, tensors: Mapping[str, Any], *, to_write: bool) -> None:
        self._values = tensors
        self.found = [_find(name, tensors[name], to_write=to_write) for name in sorted(tensors)]

    def check_unmoved(self) -> None:
        for old in self.found:
            new = _find(old.name, self._values[old.name], to_write=False)
            if (new.description(), new.address) != (old.description(), old.address):
                raise ValueError(f"tensor {old.name!r} has moved or changed shape; update in place")


def check_apart(arrays: Iterable[Array]) -> None:
    """Refuses arrays that share memory, since two writes to one byte would race."""
    sizes = ((a, math.prod(a.shape) * _SIZES[a.dtype]) for a in arrays)
    spans = sorted((a.address, a.address + size, a.name) for a, size in sizes if size)
    for (_, end, name), (start, _, other) in pairwise(spans):
        if start < end:
            raise ValueError(f"tensors {name!r} and {other!r} share memory; register only one")
