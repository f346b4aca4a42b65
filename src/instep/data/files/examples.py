"""TensorFlow's `Example`, which most TFRecords hold."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from instep.base.errors import InputError
from instep.data import elements

import numpy as np

_SCHEMA = """name: "example" syntax: "proto3"
message_type { name: "Bytes" field { name: "value" number: 1 type: TYPE_BYTES label: LABEL_REPEATED } }
message_type { name: "Floats" field { name: "value" number: 1 type: TYPE_FLOAT label: LABEL_REPEATED } }
message_type { name: "Integers" field { name: "value" number: 1 type: TYPE_INT64 label: LABEL_REPEATED } }
message_type { name: "Feature" oneof_decl { name: "kind" }
  field { name: "string" number: 1 type_name: "Bytes" oneof_index: 0 }
  field { name: "float32" number: 2 type_name: "Floats" oneof_index: 0 }
  field { name: "int64" number: 3 type_name: "Integers" oneof_index: 0 } }
message_type { name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING } field { name: "value" number: 2 type_name: "Feature" } }
message_type { name: "Features" field { name: "entries" number: 1 type_name: "Entry" label: LABEL_REPEATED } }
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }"""
_TYPES = {"string": object, "float32": np.float32, "int64": np.int64}


class FixedLenFeature(NamedTuple):
    """A feature of this shape. `dtype` is "string", "float32" or "int64". Without a default it must be there."""

    shape: Sequence[int]
    dtype: Any
    default_value: Any = None


class FixedLenSequenceFeature(NamedTuple):
    """Any number of values of this shape. A batch is padded with the default."""

    shape: Sequence[int]
    dtype: Any
    allow_missing: bool = False
    default_value: Any = None


class VarLenFeature(NamedTuple):
    """Any number of values, as a vector. A batch is padded with zeros, as `tf.sparse.to_dense` pads it."""

    dtype: Any


def parse_example(serialized: Any, features: Mapping[str, Any]) -> dict[str, Any]:
    """The `features` of one serialised Example, or of a batch of them. Strings are bytes."""
    if not isinstance(features, Mapping) or not features:
        raise InputError(f'features is {features!r}. Give a dict such as {{"label": FixedLenFeature([], "int64")}}.')
    if isinstance(serialized, np.ndarray) and not serialized.ndim:
        serialized = serialized.item()
    if isinstance(serialized, bytes):
        found = features_of(serialized)
        return {name: _value(name, wanted, found) for name, wanted in features.items()}
    if not isinstance(serialized, list | np.ndarray) or not len(serialized) or not isinstance(serialized[0], bytes):
        raise InputError(f"parse_example got {type(serialized).__name__}. Give a record's bytes, or a batch of them.")
    rows = [parse_example(bytes(own), features) for own in serialized]

    def batch(values: list[Any], wanted: Any) -> Any:
        if isinstance(wanted, FixedLenFeature):
            return elements.stack(values)
        filler = getattr(wanted, "default_value", None)
        return elements.pad_and_stack(values, False, None, filler.encode() if isinstance(filler, str) else filler)

    return {name: batch([row[name] for row in rows], wanted) for name, wanted in features.items()}


def features_of(record: bytes) -> dict[str, tuple[str, Sequence[Any]]]:
    """The type and the values of each."""
    from google.protobuf.message import DecodeError

    try:
        entries = _example_class().FromString(record).features.entries
    except DecodeError:
        raise InputError(
            f"A record that begins {record[:24]!r} is no serialised Example. Parse it as what it was written from."
        ) from None
    kinds = ((entry.key, entry.value, entry.value.WhichOneof("kind")) for entry in entries)
    return {key: (kind, getattr(value, kind).value) for key, value, kind in kinds if kind}


def _value(name: str, wanted: Any, found: Mapping[str, tuple[str, Sequence[Any]]]) -> Any:
    if not isinstance(wanted, FixedLenFeature | FixedLenSequenceFeature | VarLenFeature):
        raise InputError(f"The feature {name!r} is {wanted!r}. Give a FixedLenFeature or a VarLenFeature.")
    dtype = _name_of(wanted.dtype)
    kind, values = found.get(name, (dtype, None))
    if kind != dtype:
        raise InputError(f"The feature {name!r} holds {kind}, and is asked for as {dtype}. Ask for {kind}.")
    shape = () if isinstance(wanted, VarLenFeature) else tuple(wanted.shape)
    if isinstance(wanted, FixedLenFeature) and values is None and wanted.default_value is not None:
        given = np.ravel(np.array(wanted.default_value, _TYPES[dtype])).tolist()
        values = [own.encode() if isinstance(own, str) else own for own in given]
    elif values is None and not getattr(wanted, "allow_missing", isinstance(wanted, VarLenFeature)):
        repair = "a default_value" if isinstance(wanted, FixedLenFeature) else "allow_missing=True"
        raise InputError(f"A record has no feature {name!r}, only {sorted(found)}. Ask for those, or give it {repair}.")
    array, size = np.fromiter(values or (), _TYPES[dtype]), math.prod(shape)
    is_fixed = isinstance(wanted, FixedLenFeature)
    if array.size != size if is_fixed else array.size % max(size, 1):
        raise InputError(
            f"The feature {name!r} has {array.size} value(s), which do not fit the shape {list(shape)}. Correct that, "
            "or ask for a VarLenFeature."
        )
    return array.reshape(shape)[()] if is_fixed else array.reshape(array.size // max(size, 1), *shape)


def _name_of(dtype: Any) -> str:
    name = "string" if dtype in (str, bytes) else str(getattr(dtype, "name", None) or getattr(dtype, "__name__", dtype))
    if name not in _TYPES:
        raise InputError(
            f"A feature has the type {dtype!r}. An Example holds only string, float32 and int64: cast after."
        )
    return name


@functools.cache
def _example_class() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
