"""What `compare` returns."""

from dataclasses import dataclass

from ..convert.report import size_text


@dataclass(frozen=True)
class Cost:
    error: float  # the norm of the outputs' difference over their norm
    least_cosine: float  # along the last axis
    same_top: float  # the share of rows whose largest value stays in its place
    speedup: float
    nbytes: int  # of the parameters and buffers
    worst: list[str]  # patterns for `skip`, the one that lowers the error most first


class Comparison(dict[str | None, Cost]):
    """By storage. Print it for a table."""

    note = ""

    def __repr__(self) -> str:
        rows = [("storage", "error", "least cosine", "same top", "speedup", "size", "worst")]
        rows += [
            (
                str(storage),
                f"{cost.error:.2%}",
                f"{cost.least_cosine:.5f}",
                f"{cost.same_top:.1%}",
                f"{cost.speedup:.2f}x",
                size_text(cost.nbytes),
                ", ".join(cost.worst[:2]),
            )
            for storage, cost in self.items()
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join(filter(None, [*lines, self.note]))
