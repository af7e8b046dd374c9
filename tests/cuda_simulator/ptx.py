"""The syntax of PTX: one function of a module, as variables, labels and instructions."""

import re
from dataclasses import dataclass

from .errors import DeviceError, NotSimulatedError

_COMMENT_OR_DEBUG_LINE = re.compile(r"//.*|^\s*\.(?:loc|file)\b.*", re.MULTILINE)
_VARIABLE = re.compile(
    r"\.(?P<space>global|const|shared|local|param)\s+(?:\.align\s+\d+\s+)?\.[a-z]+(?P<bits>\d+)\s+"
    r"(?P<name>[\w$]+)(?:\[(?P<length>\d*)\])?(?:\s*=\s*(?P<values>[^;]*))?;"
)
_HEADER = (
    r"\.(?:entry|func)\s*(?:\((?P<results>[^)]*)\))?\s*{name}\s*\((?P<parameters>[^)]*)\)[^{{;]*\{{"
)
_PARAMETER = re.compile(r"([\w$]+)(?:\[\d+\])?\s*(?:,|\Z)")
_REGISTERS = re.compile(r"\.reg\s*\.\w+\s+([^;]+);")
_NAME = re.compile(r"[%A-Za-z_$][\w$]*")
# Braces that open a statement are scopes. Registers are told apart by name alone.
_STATEMENT = re.compile(r"[\s{}]*(?:(?P<label>[\w$]+):(?!:)|(?P<text>[^;]+);)")
_INSTRUCTION = re.compile(r"(?:@(?P<guard>\S+)\s+)?(?P<name>[\w.:]+)\s*(?P<operands>.*)")
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,\s][^,]*")
_TYPE = re.compile(r"pred|[bus](8|16|32|64)|f16|bf16|f32|f64")
_WITHOUT_EFFECT = (".reg", ".pragma")


@dataclass(frozen=True)
class Variable:
    space: str
    name: str
    element_bytes: int
    length: int  # 0 for the shared memory whose size the launch gives
    values: str | None

    @property
    def nbytes(self):
        return self.element_bytes * self.length


@dataclass(frozen=True)
class Label:
    name: str


@dataclass(frozen=True)
class Instruction:
    """``@guard opcode.modifiers.types operands``"""

    text: str
    guard: str | None
    opcode: str
    modifiers: frozenset[str]
    types: tuple[str, ...]
    operands: tuple[str, ...]

    @property
    def type(self):
        return self.types[-1] if self.types else None


@dataclass(frozen=True)
class Function:
    results: list[str]
    parameters: list[str]
    registers: set[str]  # names, and the stems of numbered ones
    variables: list[Variable]
    body: list[Label | Instruction]


def parse_function(module, name):
    """The kernel or device function `name`, with the variables that it mentions."""
    module = _COMMENT_OR_DEBUG_LINE.sub("", module)
    header = re.search(_HEADER.format(name=re.escape(name)), module)
    if header is None:
        raise DeviceError(f"the module does not define {name}")
    body = module[header.end() : _closing_brace(module, header.end())]
    statements = _VARIABLE.sub("", body)
    mentioned = set(_NAME.findall(statements))
    # Each call declares its arguments anew, under the same names. The largest of each is kept.
    declared = sorted(map(_variable, _VARIABLE.finditer(module)), key=lambda each: each.nbytes)
    return Function(
        results=_PARAMETER.findall(header["results"] or ""),
        parameters=_PARAMETER.findall(header["parameters"]),
        registers={name for names in _REGISTERS.findall(body) for name in _NAME.findall(names)},
        variables=list({each.name: each for each in declared if each.name in mentioned}.values()),
        body=list(_statements(statements.rstrip(" \t\n{}"))),
    )


def elements(operand):
    """The parts of a vector, ``{%f1, %f2}``, or of a list in parentheses. A scalar has one."""
    return operand.strip("{}()").replace(",", " ").split()


def width(type_name):
    """In bits."""
    return int(type_name.lstrip("bsuf"))


def _closing_brace(text, start):
    depth = 1
    for brace in re.compile(r"[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    raise DeviceError("a kernel's body does not end")


def _variable(found):
    length = 1 if found["length"] is None else int(found["length"] or 0)
    return Variable(found["space"], found["name"], int(found["bits"]) // 8, length, found["values"])


def _statements(body):
    position = 0
    while position < len(body):
        found = _STATEMENT.match(body, position)
        if found is None:
            raise NotSimulatedError(f"unknown PTX syntax: {body[position : position + 80]}")
        position = found.end()
        if found["label"]:
            yield Label(found["label"])
        elif not found["text"].startswith(_WITHOUT_EFFECT):
            yield _instruction(" ".join(found["text"].split()))


def _instruction(text):
    found = _INSTRUCTION.fullmatch(text)
    if found is None:
        raise NotSimulatedError(f"unknown PTX syntax: {text}")
    opcode, *suffixes = found["name"].split(".")
    types = tuple(suffix for suffix in suffixes if _TYPE.fullmatch(suffix))
    operands = tuple(operand.strip() for operand in _OPERAND.findall(found["operands"]))
    return Instruction(
        text, found["guard"], opcode, frozenset(suffixes) - {*types}, types, operands
    )
