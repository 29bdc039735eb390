"""Tensors in format strings. Where the text is that of their number, the number can stand for them."""

import re
import string
from typing import Any

import torch

from speedgap.engine.capture.tensors import Tensors
from speedgap.engine.trace import Unsupported

_PERCENT_FIELD = re.compile(r"%(?:\([^)]*\))?[-+#0 ]*[\d.*]*[hlL]?(.)")


def refuse() -> Unsupported:
    return Unsupported("it turns a tensor into text; use .item()")


def for_format(tensors: Tensors, value: Any) -> Any:
    """What `format` can be given in place of `value`."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.ndim or type(value) is not torch.Tensor:
        raise refuse()
    return tensors.number(value)


def names_whole_values(template: str) -> bool:
    """Whether `str.format` hands each of its arguments, as it is, to `format`."""
    fields = string.Formatter().parse(template)
    return not any(conversion or re.search(r"[.\[]", name or "") for _, name, _, conversion in fields)


def for_percent(tensors: Tensors, template: str, values: tuple[Any, ...]) -> tuple[Any, ...]:
    """What `template % values` can be given in place of `values`."""
    conversions = [found for found in _PERCENT_FIELD.findall(template) if found != "%"]
    if len(conversions) != len(values):
        raise refuse()
    numeric = [conversion in "dieEfFgG" for conversion in conversions]
    return tuple(
        tensors.number(value) if as_number and isinstance(value, torch.Tensor) else value
        for as_number, value in zip(numeric, values, strict=True)
    )
