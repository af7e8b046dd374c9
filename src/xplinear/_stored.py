"""The format version of pickled layers. A change of state needs a new number and a migration."""

from typing import Any

FORMAT = 1


def stamped(**state: Any) -> dict[str, Any]:
    return {"format": FORMAT, **state}


def check_format(state: dict[str, Any]) -> None:
    if state["format"] > FORMAT:
        raise ValueError(
            f"This layer was pickled in format {state['format']}, and this release of xplinear "
            f"reads formats up to {FORMAT}. Upgrade xplinear."
        )
