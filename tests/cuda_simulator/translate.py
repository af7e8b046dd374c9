"""One kernel's PTX as a C file, which defines the `Kernel` of native/kernel.h."""

from . import instructions, ptx
from .errors import NotSimulatedError
from .operands import Frame, Scope

_ALIGNMENT = 16  # of every variable; no access is wider

_TEMPLATE = """\
#include "kernel.h"
static const _Alignas(16) u8 tables[] = {{{tables}}};
static State run(Thread* thread) {{
  Register* r = thread->registers;
  switch (thread->resume_at) {{ {resumptions} }}
{body}
  return EXITED;
}}
const Kernel kernel = {{
  run, tables, sizeof tables, {registers}, {local_bytes}, {shared_bytes}, {ever_waits}}};
"""


def translate(module, name):
    translation = _Translation(module)
    kernel = ptx.parse_function(module, name)
    parameters = {name: f"thread->parameters[{at}]" for at, name in enumerate(kernel.parameters)}
    body, frame = translation.body(kernel, parameters), translation.frame
    return _TEMPLATE.format(
        tables=", ".join(map(str, translation.tables)) or "0",
        resumptions=" ".join(f"case {at + 1}: goto resume_{at + 1};" for at in range(frame.waits)),
        body=body,
        registers=len(frame.registers),
        local_bytes=translation.local_bytes,
        shared_bytes=translation.shared_bytes,
        ever_waits=int(frame.waits > 0),
    )


class _Translation:
    def __init__(self, module):
        self.module, self.frame = module, Frame()
        self.tables, self.local_bytes, self.shared_bytes = bytearray(), 0, 0

    def body(self, function, parameters, is_kernel=True):
        if not is_kernel and any(each.space == "shared" for each in function.variables):
            raise NotSimulatedError("shared memory in a function that was not inlined")
        # Shared memory without a length is the launch's, and comes after the rest.
        variables = sorted(function.variables, key=lambda variable: not variable.length)
        addresses = {variable.name: self._place(variable) for variable in variables}
        scope = Scope(self.frame, addresses | parameters, function.registers)
        statements = [*function.body, ptx.Label("end")]
        return "\n".join(self._statement(statement, scope) for statement in statements)

    def _place(self, variable):
        """Find room for it, and give its address as C."""
        nbytes = -(-variable.nbytes // _ALIGNMENT) * _ALIGNMENT
        if variable.space == "shared":
            self.shared_bytes += nbytes
            return str(self.shared_bytes - nbytes)
        if variable.space in ("local", "param"):
            self.local_bytes += nbytes
            return f"thread->local_memory + {self.local_bytes - nbytes}"
        # A variable that kernels share, or that the host sets, would need a home outside this one.
        if variable.element_bytes != 1 or variable.values is None:
            raise NotSimulatedError(f"the PTX variable {variable.name} is not a table of bytes")
        self.tables += bytes(map(int, ptx.elements(variable.values))).ljust(nbytes, b"\0")
        return f"tables + {len(self.tables) - nbytes}"

    def _statement(self, statement, scope):
        if isinstance(statement, ptx.Label):
            return f"{scope.label(statement.name)}:;"
        guard = f"if ({scope.bits(statement.guard, 'pred')}) " if statement.guard else ""
        if statement.opcode == "call" and statement.modifiers <= {"uni"}:
            return f"  {guard}{{\n{self._inlined(statement, scope)}\n  }}"
        return f"  {guard}{{ {instructions.to_c(statement, scope)} }}  // {statement.text}"

    def _inlined(self, call, caller):
        """``call (results), name, (arguments)``, where the results may be absent."""
        *results, name, arguments = call.operands
        function = ptx.parse_function(self.module, name)
        given = [each for names in (*results, arguments) for each in ptx.elements(names)]
        pairs = zip([*function.results, *function.parameters], given, strict=True)
        parameters = {theirs: caller.addresses[ours] for theirs, ours in pairs}
        return self.body(function, parameters, is_kernel=False)
