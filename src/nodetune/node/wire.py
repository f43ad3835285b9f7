"""Turns the values that pass between the controller and a node into JSON, and back.

A value is rebuilt by its annotation, which can be made of: None, bool, int, float, str, Any,
Literal, an Enum of text, a dataclass, a NamedTuple, a TypedDict, a list, Sequence or tuple,
a dict or Mapping with str or int keys, and a union of those.
"""

from __future__ import annotations

import ast
import dataclasses
import json
import sys
import types
import typing
from collections.abc import Mapping, Sequence
from enum import Enum
from functools import cache
from typing import Any, Literal, Union, get_args, get_origin

# Tells the dataclasses of a union apart. No field can have this name.
_CLASS = "class"
_UNIONS = (Union, getattr(types, "UnionType", Union))


class Malformed(ValueError):
    """Data is not of the type that was expected."""


def dumps(value: object) -> str:
    return json.dumps(value, default=_as_object)


def _as_object(value: Any) -> dict[str, Any]:
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {_CLASS: type(value).__name__, **fields}


def decode(kind: Any, data: Any) -> Any:
    """Return the value of the type `kind` that parsed JSON stands for, or raise Malformed."""
    # This comes first, since a snapshot holds thousands of texts.
    if type(data) is kind or kind is Any or (kind is float and type(data) is int):
        return data
    origin, parts = get_origin(kind), get_args(kind)
    if origin in _UNIONS:
        return _decode_union(parts, data)
    if origin is Literal and data in parts:
        return data
    if isinstance(data, list):
        if origin in (list, Sequence):
            return [decode(parts[0], item) for item in data]
        if origin is tuple and parts[-1] is ...:
            return tuple(decode(parts[0], item) for item in data)
        if origin is tuple and len(parts) == len(data):
            return tuple(map(decode, parts, data))
        if hasattr(kind, "_fields") and len(kind._fields) == len(data):
            return kind(*map(decode, hints_of(kind).values(), data))
    elif isinstance(data, dict):
        if origin in (dict, Mapping):
            return _decode_mapping(parts[0], parts[1], data)
        if dataclasses.is_dataclass(kind):
            return _decode_dataclass(kind, data)
        if hasattr(kind, "__required_keys__"):
            return _decode_typed_dict(kind, data)
    elif origin is None and isinstance(kind, type) and issubclass(kind, Enum):
        for member in kind:
            if member.value == data:
                return member
    raise Malformed(f"expected {getattr(kind, '__name__', kind)}, not {type(data).__name__}")


def _decode_union(kinds: tuple[Any, ...], data: Any) -> Any:
    if type(data) in kinds:
        return data
    kinds = tuple(kind for kind in kinds if kind is not type(None))
    if isinstance(data, dict) and _CLASS in data:
        named = tuple(kind for kind in kinds if getattr(kind, "__name__", "") == data[_CLASS])
        kinds = named or kinds
    for kind in kinds[:-1]:
        try:
            return decode(kind, data)
        except Malformed:
            continue
    return decode(kinds[-1], data)


def _decode_mapping(key_kind: Any, value_kind: Any, data: dict[str, Any]) -> dict[Any, Any]:
    values = {key: decode(value_kind, value) for key, value in data.items()}
    if key_kind is str:
        return values
    try:
        return {key_kind(key): value for key, value in values.items()}
    except ValueError:
        raise Malformed(f"expected keys of {key_kind.__name__}") from None


def _decode_dataclass(kind: Any, data: dict[str, Any]) -> Any:
    fields = _decode_fields(kind, data)
    if fields.pop(_CLASS, kind.__name__) != kind.__name__:
        raise Malformed(f"expected {kind.__name__}, not another class")
    try:
        return kind(**fields)
    except TypeError:
        raise Malformed(f"expected the fields of {kind.__name__}") from None


def _decode_typed_dict(kind: Any, data: dict[str, Any]) -> dict[str, Any]:
    if missing := kind.__required_keys__ - data.keys():
        raise Malformed(f"{kind.__name__} lacks {', '.join(sorted(missing))}")
    return _decode_fields(kind, data)


def _decode_fields(kind: Any, data: dict[str, Any]) -> dict[str, Any]:
    hints, fields = hints_of(kind), {}
    for name, value in data.items():
        try:
            # A fleet's answers share one copy of each name.
            fields[sys.intern(name)] = decode(hints.get(name, Any), value)
        except Malformed as error:
            raise Malformed(f"{name}: {error}") from None
    return fields


@cache
def hints_of(annotated: Any) -> dict[str, Any]:
    """Return what `typing.get_type_hints` would, which fails on `X | None` in Python 3.9."""
    hints = {}
    for owner in reversed(getattr(annotated, "__mro__", [annotated])):
        for name, annotation in getattr(owner, "__annotations__", {}).items():
            # A TypedDict holds its bases' annotations too, which can be from other modules.
            module = getattr(annotation, "__forward_module__", None) or owner.__module__
            text = getattr(annotation, "__forward_arg__", annotation)
            hints[name] = _evaluate(text, module) if isinstance(text, str) else annotation
    return {name: type(None) if hint is None else hint for name, hint in hints.items()}


def _evaluate(annotation: str, module: str) -> Any:
    tree = _BarsAsUnions().visit(ast.parse(annotation, mode="eval"))
    code = compile(ast.fix_missing_locations(tree), module, "eval")
    return eval(code, vars(sys.modules[module]), {"_typing": typing})


class _BarsAsUnions(ast.NodeTransformer):
    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        union = ast.Attribute(ast.Name("_typing", ast.Load()), "Union", ast.Load())
        members = ast.Tuple([self.visit(node.left), self.visit(node.right)], ast.Load())
        return ast.Subscript(union, members, ast.Load())
