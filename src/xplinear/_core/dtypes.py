"""The result dtype table, on dtype names, so that it is the same for every library."""

import sys

INTEGERS = ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32")
HALVES = ("float16", "bfloat16")
REALS = (*HALVES, "float32", "float64")
COMPLEXES = ("complex64", "complex128")
SUPPORTED = (*INTEGERS, *REALS, *COMPLEXES)


def check_supported(argument: str, dtype: str) -> None:
    if dtype in SUPPORTED:
        return
    mend = "int64 or float64" if dtype == "uint64" else "float32 or float64"
    raise TypeError(f"{argument} has dtype {dtype}, which is not supported. Cast it to {mend}.")


def check_integer_bias(b: int, dtype: str) -> None:
    """Refuse a Python int that libraries would wrap around, or fail to convert."""
    if dtype in INTEGERS:
        limit = 2**63 if dtype == "int64" else 2**31
        if not -limit <= b < limit:
            raise ValueError(
                f"b is an integer beyond the range of {dtype}, the result's dtype. Pass it as a "
                "float, for a floating result."
            )
    elif abs(b) > sys.float_info.max:
        raise ValueError("b is an integer beyond the range of any float. Scale it down.")


def number_kind(number: complex) -> str:
    """The kind of a Python number: "integer", "real" or "complex"."""
    if isinstance(number, complex):
        return "complex"
    return "real" if isinstance(number, float) else "integer"


def dtype_kind(dtype: str) -> str:
    if dtype in COMPLEXES:
        return "complex"
    return "real" if dtype in REALS else "integer"


def promote(dtypes: list[str], weak_kinds: list[str], defaults: tuple[str, str]) -> str:
    """The result dtype for operands of `dtypes`.

    Weak operands (numbers, lists) have a kind but no width. `defaults` are the library's
    default integer and floating dtypes.
    """
    floating = [dtype for dtype in dtypes if dtype not in INTEGERS]
    if not floating:
        if "real" not in weak_kinds and "complex" not in weak_kinds:
            return defaults[0]
        floating = [defaults[1]]
    double = "float64" in floating or "complex128" in floating
    if "complex" in weak_kinds or "complex64" in floating or "complex128" in floating:
        return "complex128" if double else "complex64"
    if double:
        return "float64"
    return floating[0] if all(dtype == floating[0] for dtype in floating) else "float32"


def accumulator(dtype: str) -> str:
    """The dtype in which sums for a result of `dtype` are kept."""
    return "float32" if dtype in HALVES else dtype
