"""What each PTX instruction means, in C. An opcode, type or modifier that is not here is an error.

To add one, read its entry in NVIDIA's "Parallel Thread Execution ISA" and give it a row in RULES.
An `.approx` instruction is computed exactly, which is within its error.
"""

from collections.abc import Callable
from dataclasses import dataclass

from .errors import NotSimulatedError
from .operands import HALVES, c_type
from .ptx import elements, width

SIGNED, UNSIGNED = "s16 s32 s64", "u16 u32 u64"
INTEGERS, BITS = f"{SIGNED} {UNSIGNED}", "b16 b32 b64"
FLOATS, HALF_FLOATS = "f32 f64", "f16 bf16"
NUMBERS = f"{INTEGERS} s8 u8 {FLOATS} {HALF_FLOATS}"
STORED = f"{INTEGERS} s8 u8 {BITS} b8 {FLOATS}"

DIRECTED = {"rz", "rm", "rp"}
ROUNDED = "rn rz rm rp ftz"
TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
SPACES = "global shared local const param"

ORDERED = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
INTEGER_COMPARISONS = {
    name: f"{{a}} {operator} {{b}}"
    for name, operator in (ORDERED | {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}).items()
}
_NAN = "__builtin_isunordered({a}, {b})"
FLOAT_COMPARISONS = {
    **{name: f"!{_NAN} && {{a}} {operator} {{b}}" for name, operator in ORDERED.items()},
    **{f"{name}u": f"{_NAN} || {{a}} {operator} {{b}}" for name, operator in ORDERED.items()},
    "nan": _NAN,
    "num": f"!{_NAN}",
}


@dataclass(frozen=True)
class Rule:
    name: str  # the opcode, and any modifiers that must be there: "mul.wide"
    types: str
    optional_modifiers: str
    to_c: Callable  # (instruction, scope) to C statements

    def covers(self, instruction):
        required = set(self.name.split(".")[1:])
        return (
            required <= instruction.modifiers <= {*required, *self.optional_modifiers.split()}
            and set(instruction.types) <= set(self.types.split())
            and bool(instruction.types) == bool(self.types)
        )


def to_c(instruction, scope):
    for rule in _RULES_BY_OPCODE.get(instruction.opcode, ()):
        if rule.covers(instruction):
            code = rule.to_c(instruction, scope)
            for mode in instruction.modifiers & DIRECTED:
                code = f"ptx_set_rounding(ROUND_{mode}); {code} ptx_set_rounding(ROUND_rn);"
            return code
    known = instruction.opcode in _RULES_BY_OPCODE
    what = "type or modifier" if known else "instruction"
    raise NotSimulatedError(f"unknown PTX {what} in `{instruction.text}`")


def formula(template, result=None, **other_types):
    """The first operand becomes `template` of the others, which are {a}, {b}, {c} and {d}.

    All have the instruction's type, unless `result` or a keyword gives another; "wide" is twice as
    wide. {f} ends a math function's name, {n} is the width, and {signed} is 0 or 1.
    """

    def translate(instruction, scope):
        own, modifiers = instruction.type, instruction.modifiers
        bits = 1 if own == "pred" else width(own)

        def resolved(type_name):
            return f"{own[0]}{2 * bits}" if type_name == "wide" else type_name or own

        destination, *sources = instruction.operands
        values = {
            letter: scope.read(source, resolved(other_types.get(letter)), modifiers)
            for letter, source in zip("abcd", sources, strict=False)
        }
        if len(sources) != sum(f"{{{letter}}}" in template for letter in "abcd"):
            raise NotSimulatedError(f"unknown PTX operands in `{instruction.text}`")
        facts = {"f": "f" if own == "f32" else "", "n": bits, "signed": int(own[0] == "s")}
        value = template.format(**values, **facts, s="s" if facts["signed"] else "u")
        return scope.write(destination, resolved(result), f"({value})", modifiers)

    return translate


def statement(code):
    return lambda instruction, scope: code


def set_mask(comparison):
    """`set`: a comparison that gives 1.0 or all ones, where `setp` gives a predicate."""

    def translate(instruction, scope):
        result = instruction.types[0]
        true = -1 if result[0] in "su" else 1
        return formula(f"({comparison}) ? {true} : 0", result)(instruction, scope)

    return translate


def select(instruction, scope):
    # As bits, so that a NaN keeps its payload.
    kind = f"b{width(instruction.type)}"
    destination, yes, no, predicate = instruction.operands
    value = f"{scope.bits(predicate, 'pred')} ? {scope.bits(yes, kind)} : {scope.bits(no, kind)}"
    return scope.write_bits(destination, kind, value)


def move(instruction, scope):
    """Also packs a vector into one register, or unpacks it, lowest part first."""
    kind = instruction.type
    destinations, sources = map(elements, instruction.operands)
    if len(destinations) == len(sources) == 1:
        return scope.write_bits(destinations[0], kind, scope.bits(sources[0], kind))
    step = width(kind) // max(len(destinations), len(sources))
    whole = " | ".join(
        f"(u64){scope.bits(source, f'b{width(kind) // len(sources)}')} << {step * position}"
        for position, source in enumerate(sources)
    )
    return f"u64 whole = {whole}; " + " ".join(
        scope.write_bits(
            part, f"b{width(kind) // len(destinations)}", f"whole >> {step * position}"
        )
        for position, part in enumerate(destinations)
    )


def convert(instruction, scope):
    (result, source_type), modifiers = instruction.types, instruction.modifiers
    from_float, to_float = ("f" in kind for kind in (source_type, result))
    if (result in HALVES and modifiers & DIRECTED) or ("sat" in modifiers and not to_float):
        raise NotSimulatedError(f"unknown PTX type or modifier in `{instruction.text}`")
    destination, source = instruction.operands
    value = scope.read(source, source_type, modifiers)
    for mode in modifiers & TO_WHOLE.keys():
        value = f"__builtin_{TO_WHOLE[mode]}({value})"
    if from_float and not to_float:
        value = f"ptx_to_integer({value}, {width(result)}, {int(result[0] == 's')})"
    return scope.write(destination, result, value, modifiers)


def _pointer(instruction, scope, operand, count=1):
    """Declares `p`, which points to `count` elements at the address `operand`."""
    kind, address = c_type(instruction.type), scope.address(operand)
    if "param" in instruction.modifiers:  # the host's own copy, which it need not have aligned
        return f"{kind}* p = ({kind}*)({address}); "
    (check,) = instruction.modifiers & {"global", "shared"} or {"unchecked"}
    return f"{kind}* p = ptx_{check}({address}, {count} * sizeof *p); "


def load(instruction, scope):
    destinations = elements(instruction.operands[0])
    return _pointer(instruction, scope, instruction.operands[1], len(destinations)) + " ".join(
        scope.write_bits(destination, instruction.type, f"p[{position}]")
        for position, destination in enumerate(destinations)
    )


def store(instruction, scope):
    sources = elements(instruction.operands[1])
    return _pointer(instruction, scope, instruction.operands[0], len(sources)) + " ".join(
        f"p[{position}] = {scope.bits(source, instruction.type)};"
        for position, source in enumerate(sources)
    )


def atomic_add(instruction, scope):
    # Threads take turns, so every instruction is atomic.
    (destination, address, source), kind = instruction.operands, instruction.type
    update = f"{c_type(kind)} old = *p; *p += {scope.bits(source, kind)}; "
    return _pointer(instruction, scope, address) + update + scope.write(destination, kind, "old")


def branch(instruction, scope):
    (label,) = instruction.operands
    return f"goto {scope.label(label)};"


def block_barrier(instruction, scope):
    if instruction.operands != ("0",):
        raise NotSimulatedError(f"unknown PTX operands in `{instruction.text}`")
    return scope.wait("WAITS_FOR_BLOCK")


def warp_barrier(instruction, scope):
    (mask,) = instruction.operands
    return f"thread->lane_mask = {scope.bits(mask, 'u32')}; " + scope.wait("WAITS_FOR_WARP")


def shuffle(instruction, scope):
    (mode,) = instruction.modifiers - {"sync"}
    destination, _, in_range = instruction.operands[0].partition("|")
    value, offset, bounds, mask = (scope.bits(each, "u32") for each in instruction.operands[1:])
    return " ".join(
        [
            f"int source = ptx_shuffle_source(SHUFFLE_{mode}, thread->laneid, {offset}, {bounds});",
            "thread->source_lane = source < 0 ? thread->laneid : source;",
            f"thread->offered = {value}; thread->lane_mask = {mask};",
            scope.write(in_range or "_", "pred", "source >= 0"),
            scope.wait("WAITS_FOR_WARP"),
            scope.write(destination, "b32", "thread->received"),
        ]
    )


_FUNNEL = "((u64){b} << 32 | {a})"

RULES = [
    # Integers. In the templates, {s} is "s" for a signed type and "u" for another.
    Rule("add", INTEGERS, "", formula("{a} + {b}")),
    Rule("sub", INTEGERS, "", formula("{a} - {b}")),
    Rule("mul.lo", INTEGERS, "", formula("{a} * {b}")),
    Rule("mul.hi", INTEGERS, "", formula("({s}128){a} * {b} >> {n}")),
    Rule("mul.wide", INTEGERS, "", formula("({s}64){a} * {b}", "wide")),
    Rule("mad.lo", INTEGERS, "", formula("{a} * {b} + {c}")),
    Rule("mad.wide", INTEGERS, "", formula("({s}64){a} * {b} + {c}", "wide", c="wide")),
    # A GPU does not trap on a zero divisor, nor on the lowest value over -1.
    Rule("div", INTEGERS, "", formula("{b} ? ({s}128){a} / {b} : -1")),
    Rule("rem", INTEGERS, "", formula("{b} ? ({s}128){a} % {b} : -1")),
    Rule("neg", SIGNED, "", formula("-{a}")),
    Rule("abs", SIGNED, "", formula("{a} < 0 ? -{a} : {a}")),
    Rule("min", INTEGERS, "", formula("{a} < {b} ? {a} : {b}")),
    Rule("max", INTEGERS, "", formula("{a} > {b} ? {a} : {b}")),
    # Bits
    Rule("and", f"{BITS} pred", "", formula("{a} & {b}")),
    Rule("or", f"{BITS} pred", "", formula("{a} | {b}")),
    Rule("xor", f"{BITS} pred", "", formula("{a} ^ {b}")),
    Rule("not", BITS, "", formula("~{a}")),
    Rule("not", "pred", "", formula("!{a}")),
    Rule("shl", BITS, "", formula("{b} < {n} ? {a} << {b} : 0", b="u32")),
    Rule("shr", f"{BITS} {UNSIGNED}", "", formula("{b} < {n} ? {a} >> {b} : 0", b="u32")),
    Rule("shr", SIGNED, "", formula("{a} >> ({b} < {n} ? {b} : {n} - 1)", b="u32")),
    Rule("shf.l.wrap", "b32", "", formula(_FUNNEL + " << ({c} & 31) >> 32")),
    Rule("shf.r.wrap", "b32", "", formula(_FUNNEL + " >> ({c} & 31)")),
    Rule("bfe", INTEGERS, "", formula("ptx_extract_bits({a}, {b}, {c}, {n}, {signed})")),
    Rule("bfi", BITS, "", formula("ptx_insert_bits({a}, {b}, {c}, {d})")),
    Rule("prmt", "b32", "", formula("ptx_permute_bytes({a}, {b}, {c})")),
    Rule("popc", BITS, "", formula("__builtin_popcountll({a})", "u32")),
    Rule("clz", BITS, "", formula("{a} ? __builtin_clzll({a}) - 64 + {n} : {n}", "u32")),
    # Floating point. Halves are computed in double and rounded to nearest, never flushed.
    *(
        Rule(opcode, types, modifiers, formula(template))
        for types, modifiers in [(FLOATS, f"{ROUNDED} sat"), (HALF_FLOATS, "rn")]
        for opcode, template in [
            ("add", "{a} + {b}"),
            ("sub", "{a} - {b}"),
            ("mul", "{a} * {b}"),
            ("fma", "__builtin_fma{f}({a}, {b}, {c})"),
        ]
    ),
    *(
        Rule(opcode, types, modifiers, formula(template))
        for types, modifiers in [(FLOATS, "ftz"), (HALF_FLOATS, "")]
        for opcode, template in [
            ("neg", "-{a}"),
            ("abs", "__builtin_fabs{f}({a})"),
            ("min", "__builtin_fmin{f}({a}, {b})"),
            ("max", "__builtin_fmax{f}({a}, {b})"),
            ("min.NaN", _NAN + " ? {a} + {b} : __builtin_fmin{f}({a}, {b})"),
            ("max.NaN", _NAN + " ? {a} + {b} : __builtin_fmax{f}({a}, {b})"),
        ]
    ),
    Rule("div", FLOATS, f"{ROUNDED} approx full", formula("{a} / {b}")),
    Rule("rcp", FLOATS, f"{ROUNDED} approx", formula("1 / {a}")),
    Rule("sqrt", FLOATS, f"{ROUNDED} approx", formula("__builtin_sqrt{f}({a})")),
    Rule("rsqrt.approx", FLOATS, "ftz", formula("1 / __builtin_sqrt({a})")),
    Rule("ex2.approx", "f32", "ftz", formula("__builtin_exp2f({a})")),
    Rule("lg2.approx", "f32", "ftz", formula("__builtin_log2f({a})")),
    Rule("tanh.approx", "f32", "", formula("__builtin_tanhf({a})")),
    Rule("copysign", FLOATS, "", formula("__builtin_copysign{f}({b}, {a})")),
    Rule("testp.finite", FLOATS, "", formula("__builtin_isfinite({a}) != 0", "pred")),
    Rule("testp.infinite", FLOATS, "", formula("__builtin_isinf({a}) != 0", "pred")),
    Rule("testp.notanumber", FLOATS, "", formula("__builtin_isnan({a}) != 0", "pred")),
    # Comparison and choice
    *(
        Rule(f"setp.{name}", types, modifiers, formula(comparison, "pred"))
        for types, modifiers, comparisons in [
            (f"{INTEGERS} {BITS}", "", INTEGER_COMPARISONS),
            (FLOATS, "ftz", FLOAT_COMPARISONS),
            (HALF_FLOATS, "", FLOAT_COMPARISONS),
        ]
        for name, comparison in comparisons.items()
    ),
    *(
        Rule(f"set.{name}", f"u32 s32 {FLOATS} {HALF_FLOATS}", "", set_mask(comparison))
        for name, comparison in FLOAT_COMPARISONS.items()
    ),
    Rule("selp", STORED, "", select),
    # Moving data. Only shared addresses differ from generic ones: they are offsets.
    Rule("mov", f"{STORED} pred", "", move),
    Rule("cvt", NUMBERS, f"{ROUNDED} sat {' '.join(TO_WHOLE)}", convert),
    Rule("cvta", "u64", "to global local const", formula("{a}")),
    Rule("cvta.shared", "u64", "", formula("(u64)ptx_shared_memory + {a}")),
    Rule("cvta.to.shared", "u64", "", formula("{a} - (u64)ptx_shared_memory")),
    Rule("ld", STORED, f"{SPACES} nc volatile v2 v4", load),
    Rule("st", STORED, "global shared local param volatile v2 v4", store),
    Rule("atom.add", f"{INTEGERS} {FLOATS}", "global shared", atomic_add),
    # Control. A call is replaced by its function, in translate.py.
    Rule("bra", "", "uni", branch),
    Rule("ret", "", "uni", lambda instruction, scope: f"goto {scope.label('end')};"),
    Rule("exit", "", "", statement("return EXITED;")),
    Rule("trap", "", "", statement('ptx_fault("a trap");')),
    Rule("bar.sync", "", "", block_barrier),
    Rule("barrier.sync", "", "aligned", block_barrier),
    Rule("bar.warp.sync", "", "", warp_barrier),
    Rule("shfl.sync", "b32", "up down bfly idx", shuffle),
]

_RULES_BY_OPCODE = {}
for _rule in RULES:
    _RULES_BY_OPCODE.setdefault(_rule.name.partition(".")[0], []).append(_rule)
