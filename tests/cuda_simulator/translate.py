"""One kernel's PTX as a C file, which defines the `Kernel` of native/kernel.h."""

from . import instructions, ptx
from .errors import NotSimulatedError
from .operands import Scope, c_label

_ALIGNMENT = 16  # of every variable; no access is wider

_TEMPLATE = """\
#include "kernel.h"
{tables}
static State run(Thread* thread) {{
  Register* r = thread->registers;
  switch (thread->resume_at) {{ {resumptions} }}
{body}
  return EXITED;
}}
const Kernel kernel = {{run, {registers}, {local_bytes}, {shared_bytes}, {ever_waits}}};
"""


def translate(module, name):
    entry = ptx.parse_entry(module, name)
    addresses = {name: f"thread->parameters[{at}]" for at, name in enumerate(entry.parameters)}
    tables, used = [], {"local": 0, "shared": 0}
    # Shared memory without a length is the launch's, and comes after the rest.
    for variable in sorted(entry.variables, key=lambda variable: not variable.length):
        if variable.space in used:
            base = "thread->local_memory" if variable.space == "local" else "0"
            addresses[variable.name] = f"{base} + {used[variable.space]}"
            used[variable.space] += -(-variable.nbytes // _ALIGNMENT) * _ALIGNMENT
        else:
            addresses[variable.name] = f"table_{len(tables)}"
            tables.append(_table(variable, addresses[variable.name]))

    scope = Scope(addresses, entry.registers)
    body = [_statement(statement, scope) for statement in entry.body]
    return _TEMPLATE.format(
        tables="\n".join(tables),
        resumptions=" ".join(f"case {at + 1}: goto resume_{at + 1};" for at in range(scope.waits)),
        body="\n".join(body),
        registers=len(scope.registers),
        local_bytes=used["local"],
        shared_bytes=used["shared"],
        ever_waits=int(scope.waits > 0),
    )


def _table(variable, name):
    # A variable that kernels share, or that the host sets, would need a home outside the kernel.
    if variable.element_bytes != 1 or variable.values is None:
        raise NotSimulatedError(f"the PTX variable {variable.name} is not a table of bytes")
    return f"static _Alignas({_ALIGNMENT}) u8 {name}[{variable.length}] = {variable.values};"


def _statement(statement, scope):
    if isinstance(statement, ptx.Label):
        return f"{c_label(statement.name)}:;"
    guard = f"if ({scope.bits(statement.guard, 'pred')}) " if statement.guard else ""
    return f"  {guard}{{ {instructions.to_c(statement, scope)} }}  // {statement.text}"
