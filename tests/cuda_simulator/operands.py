"""PTX operands as C expressions: where a kernel's names live, and how each type is read."""

import itertools
import re

from .errors import NotSimulatedError
from .ptx import width

HALVES = ("f16", "bf16")
_SPECIAL_REGISTER = re.compile(r"%(n?(tid|ctaid)\.[xyz]|laneid)")
_FLOAT_BITS = re.compile(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}")
_INTEGER = re.compile(r"-?(0[xX][0-9a-fA-F]+|\d+)U?")


def c_type(type_name):
    """Also the member of a `Register` that holds this type. Halves are held as their bits."""
    if type_name == "pred":
        return "u8"
    return "u16" if type_name in HALVES else type_name.replace("b", "u")


class Frame:
    """What a thread needs for a kernel and for all that it calls."""

    def __init__(self):
        self.registers = {}  # those in use, each with its index
        self.waits = 0  # places where the thread can wait
        self.scope_numbers = itertools.count()


class Scope:
    """The names of a kernel, or of one call of a device function."""

    def __init__(self, frame, addresses, registers):
        self.frame, self.number = frame, next(frame.scope_numbers)
        self.addresses = addresses  # of parameters and variables, as C
        self.declared = registers

    def label(self, name):
        return f"label_{self.number}_{name.replace('$', '_')}"

    def register(self, name):
        # `.reg .f32 %f<9>` declares %f0 to %f8. Anything else, such as %clock, is the device's.
        if name != "_" and not {name, name.rstrip("0123456789")} & self.declared:
            raise NotSimulatedError(f"unknown PTX operand {name}")
        in_use = self.frame.registers
        return f"r[{in_use.setdefault((self.number, name), len(in_use))}]"

    def bits(self, operand, type_name):
        """The operand, with no conversion of halves and no flushing."""
        member = c_type(type_name)
        if operand.startswith("!"):
            return f"!{self.bits(operand[1:], type_name)}"
        if _FLOAT_BITS.fullmatch(operand):
            return f"(Register){{.u64 = 0x{operand[2:]}}}.{member}"
        if _INTEGER.fullmatch(operand):
            number = f"{operand.removesuffix('U')}ULL"
            return f"({number} != 0)" if type_name == "pred" else f"({member}){number}"
        if _SPECIAL_REGISTER.fullmatch(operand):
            return f"({member})thread->{operand[1:]}"
        if operand in self.addresses:
            return f"({member})(u64)({self.addresses[operand]})"
        return f"{self.register(operand)}.{member}"

    def read(self, operand, type_name, modifiers=()):
        value = self.bits(operand, type_name)
        if type_name in HALVES:
            return f"ptx_from_{type_name}({value})"
        return _flushed(value, type_name, modifiers)

    def write(self, operand, type_name, value, modifiers=()):
        """A C statement."""
        if "sat" in modifiers:
            value = f"ptx_saturate({value})"
        if type_name in HALVES:
            value = f"ptx_to_{type_name}({value})"
        return self.write_bits(operand, type_name, _flushed(value, type_name, modifiers))

    def write_bits(self, operand, type_name, value):
        register, member = self.register(operand), c_type(type_name)
        if type_name == "pred" or type_name.startswith("f") or width(type_name) == 64:
            return f"{register}.{member} = {value};"
        # A load or a conversion may fill a wider register, so integers are always extended.
        return f"{register}.u64 = ({member})({value});"

    def address(self, operand):
        """Of ``[base]`` or ``[base+offset]``."""
        base, _, offset = operand.strip("[]").partition("+")
        return f"{self.bits(base.strip(), 'u64')} + {int(offset or '0', 0)}"

    def wait(self, state):
        """A C statement that leaves the kernel, and the label at which the thread comes back."""
        self.frame.waits = number = self.frame.waits + 1
        return f"thread->resume_at = {number}; return {state}; resume_{number}:;"


def _flushed(value, type_name, modifiers):
    # Only a double's own instructions flush it: `cvt.ftz.f64.f32` means the float.
    flushes = "ftz" in modifiers and (
        type_name == "f32" or (type_name == "f64" and "approx" in modifiers)
    )
    return f"ptx_flush_{type_name}({value})" if flushes else value
