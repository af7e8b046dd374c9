"""The one store of plans. A plan depends only on types, shapes, dtypes and options."""

from collections.abc import Hashable
from typing import Any

# A server meets new shapes all day, so the store must not grow without end.
_MOST_PLANS = 4096

PLANS: dict[Hashable, Any] = {}


def store(key: Hashable, plan: Any) -> None:
    if len(PLANS) >= _MOST_PLANS:
        PLANS.clear()
    PLANS[key] = plan
