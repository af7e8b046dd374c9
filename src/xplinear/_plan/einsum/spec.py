"""Parse an `einlinear` spec and sort its indices by the part that they play."""

from typing import NamedTuple, NoReturn

from ..._core.typing import Shape

_ELLIPSIS = "..."


class Indices(NamedTuple):
    """One label for each axis. The axes under ``...`` are numbered from the right: "1", "2"."""

    x: list[str]
    w: list[str]
    output: list[str]


def parse(spec: str, x_shape: Shape, w_shape: Shape) -> Indices:
    x, w, output = _terms(spec)
    x_labels, w_labels = [label for label, _ in x], [label for label, _ in w]
    output_labels = [label for label, _ in output]
    for label, position in output:
        if label != _ELLIPSIS and label not in x_labels and label not in w_labels:
            refuse(spec, position, f"Index '{label}' of the output is in neither X nor W.")
    for argument, term, other in (("X", x, w_labels), ("W", w, x_labels)):
        for label, position in term:
            if label != _ELLIPSIS and label not in other and label not in output_labels:
                refuse(
                    spec,
                    position,
                    f"Index '{label}' is only in {argument}, and not in the output. If it is no "
                    f"typo, add it to the output, or sum {argument} over that axis first.",
                )

    x_hidden = _hidden_axes(spec, "X", x_labels, x_shape)
    w_hidden = _hidden_axes(spec, "W", w_labels, w_shape)
    hidden = max(x_hidden, w_hidden)
    if hidden and _ELLIPSIS not in output_labels:
        refuse(
            spec, spec.index("."), "The axes under '...' are missing from the output: add '...'."
        )
    return Indices(
        _spelled_out(x_labels, x_hidden),
        _spelled_out(w_labels, w_hidden),
        _spelled_out(output_labels, hidden),
    )


def refuse(spec: str, position: int, problem: str) -> NoReturn:
    raise ValueError(f"{problem}\n    {spec}\n    {' ' * position}^")


def _terms(spec: str) -> list[list[tuple[str, int]]]:
    """The (label, position) pairs of X, W and the output."""
    terms: list[list[tuple[str, int]]] = [[]]
    form = 'A spec has the form "X\'s indices,W\'s indices->output", as in "bn,mn->bm".'
    position = 0
    while position < len(spec):
        token = spec[position]
        for longer in (_ELLIPSIS, "->"):
            if spec[position : position + len(longer)] == longer:
                token = longer
        if token in (",", "->"):
            if len(terms) != (1 if token == "," else 2):
                refuse(spec, position, f"'{token}' is out of place: there are two operands. {form}")
            terms.append([])
        elif token == _ELLIPSIS or token.isalpha():
            if token in [label for label, _ in terms[-1]]:
                where = ("X", "W", "the output")[len(terms) - 1]
                refuse(spec, position, f"Index '{token}' is repeated in {where}. Rename one.")
            terms[-1].append((token, position))
        elif token != " ":
            refuse(spec, position, f"'{token}' is not an index. Use single letters and '...'.")
        position += len(token)
    if len(terms) < 3:
        missing = "an explicit output after '->'" if len(terms) == 2 else "W's indices"
        refuse(spec, len(spec), f"The spec needs {missing}. {form}")
    return terms


def _hidden_axes(spec: str, argument: str, labels: list[str], shape: Shape) -> int:
    named = [label for label in labels if label != _ELLIPSIS]
    if len(shape) < len(named) or (len(shape) > len(named) and _ELLIPSIS not in labels):
        refuse(
            spec,
            0 if argument == "X" else spec.index(",") + 1,
            f"{argument} has shape {shape}, so {len(shape)} axes, but '{''.join(labels)}' names "
            f"{len(named)}. Give each axis an index, or cover some with '...'.",
        )
    return len(shape) - len(named)


def _spelled_out(labels: list[str], hidden: int) -> list[str]:
    spelled: list[str] = []
    for label in labels:
        spelled += [str(hidden - axis) for axis in range(hidden)] if label == _ELLIPSIS else [label]
    return spelled
