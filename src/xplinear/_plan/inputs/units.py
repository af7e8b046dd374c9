"""Quantities of pint, astropy, unyt and the like. Results are plain arrays, so units are lost."""

import warnings
from typing import Any

import numpy as np

_NO_UNIT = ("", "dimensionless", "1.0 dimensionless")


def unit_of(value: Any) -> Any:
    """None for all but a quantity with a unit."""
    for name in ("unit", "units"):
        # On a table or a DataArray, the attribute may be a column or a note of that name.
        if isinstance(value, np.ndarray) or hasattr(type(value), name):
            unit = getattr(value, name, None)
            if hasattr(unit, "__truediv__"):
                return None if str(unit) in _NO_UNIT else unit
    return None


def magnitude(value: Any) -> Any:
    """The numbers of a quantity that wraps them; any other value as it is."""
    wraps = hasattr(type(value), "magnitude") and hasattr(type(value), "units")
    return value.magnitude if wraps else value


def check(found: dict[str, list[Any]]) -> None:
    """Refuse sums of unlike units, and warn of the rest. `found` has each operand's units."""
    units = {argument: every[0] for argument, every in found.items() if every}
    for argument, unit in units.items():
        for other in found[argument][1:]:
            if _differ(unit, other):
                raise ValueError(
                    f"{argument} holds quantities in {_name(unit)} and in {_name(other)}, whose "
                    f"numbers would be added as they are. {_mend(argument)}"
                )
    if {"scales", "offsets"} <= units.keys() and _differ(units["scales"], units["offsets"]):
        raise ValueError(
            f"scales has the unit {_name(units['scales'])} and offsets {_name(units['offsets'])}, "
            f"but their numbers would be added as they are. {_mend('offsets')}"
        )
    factors = [units[argument] for argument in ("X", "W") if argument in units]
    # A layer is made without X, whose unit may yet make the two agree.
    if factors and "b" in units and "X" in found:
        product = _product(factors)
        if product is not None and _differ(product, units["b"]):
            raise ValueError(
                f"The product of X and W has the unit {_name(product)} and b has "
                f"{_name(units['b'])}, but their numbers would be added as they are. {_mend('b')}"
            )
    for argument, unit in units.items():
        warnings.warn(
            f"{argument} is a quantity in {_name(unit)}. Its numbers are used as they are, and "
            f"the result has no unit. {_mend(argument)}",
            stacklevel=2,
        )


def of_layer(W: Any, b: Any, before: tuple[str, str, str] | None) -> tuple[str, str, str] | None:
    """What a layer keeps of the units of new arrays: those of W and b, and the one that X needs.

    They are text, so that a saved layer needs no library. "" is no unit, and "?" an unknown one.
    """
    held = before or ("", "", "")
    w_name, b_name = (
        old if new is None else _name(new) for new, old in zip((W, b), held, strict=False)
    )
    if (w_name, b_name) == held[:2]:
        return before
    if not (w_name and b_name):
        return w_name, b_name, b_name
    try:
        needed = _name(b / W)
    except (TypeError, ValueError):  # of two libraries, or only one is new
        needed = "?"
    return w_name, b_name, "" if w_name == b_name else needed


def check_inputs(unit: Any, layer: tuple[str, str, str]) -> None:
    """The rule of `check`, for an X with this `unit` and a layer that keeps plain numbers."""
    w_name, b_name, needed = layer
    found = "" if unit is None else _name(unit)
    if b_name and (found or w_name) and found != needed:
        raise ValueError(
            f"The layer's b has the unit {b_name} and its W {w_name or 'none'}, so X needs "
            f"{needed or 'none'}, but it has {found or 'none'}. Their numbers would be added as "
            "they are. Convert X, or make the layer and X of plain numbers in units that agree."
        )


def _mend(argument: str) -> str:
    return (
        f"Pass plain numbers in units that agree: {argument}.to_value(unit), or "
        f"{argument}.m_as(unit) with pint."
    )


def _name(unit: Any) -> str:
    return str(unit).removeprefix("1.0 ")  # in `quantities`, a unit is itself a quantity


def _product(factors: list[Any]) -> Any:
    try:
        return factors[0] if len(factors) == 1 else factors[0] * factors[1]
    except (TypeError, ValueError):  # of two libraries, or with an offset, as °C has
        return None


def _differ(first: Any, second: Any) -> bool:
    if type(first).__module__.partition(".")[0] != type(second).__module__.partition(".")[0]:
        return _name(first) != _name(second)
    return first is not second and not first == second  # noqa: SIM201
