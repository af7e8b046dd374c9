"""A few rows among many frozen experts: the call on only the layers that they chose.

A plan looks at every layer, which takes longer than a few small products. So layers that have
passed, and are all alike, are remembered by their identities for as long as they all live.
"""

import math
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._core import thresholds
from ..._core.typing import OptionalArray, OwnArray
from ..._dispatch import backend_of, signature
from .plan import IndexedPlan, kept_plan, plan_frozen_experts

_MOST_ENTRIES = 1024


class _Alike(NamedTuple):
    references: list["weakref.ref[Any]"]  # each forgets the entry when its layer goes
    plans: dict[Hashable, IndexedPlan]  # of calls that have a layer for each choice


_KNOWN: dict[int, _Alike] = {}  # by the hash of the tuple of layers


def on_chosen(
    X: Any, layers: Sequence[Any], index: Any, activation: Any, layout: Any
) -> OptionalArray:
    """The result of a call like one that was remembered, or None."""
    try:
        plan = _KNOWN[hash(tuple(layers))].plans[signature(X, index, None), activation, layout]
    except (KeyError, TypeError):  # an array has no hash, nor has a symbolic length
        return None
    library, is_numpy = plan.backend.library, type(index) is np.ndarray
    if not (is_numpy or library.is_at_hand(index)):
        return None
    experts = index.reshape(-1).tolist()
    if min(experts) < 0 or max(experts) >= len(layers):
        return None
    # Choices that agree share the first one's layer, and so one product.
    places: OwnArray = np.array(list(map(experts.index, experts)), np.int64).reshape(index.shape)
    states = [layers[expert]._state for expert in experts]
    Y: OptionalArray = plan.route.run(
        X,
        tuple([state.weights for state in states]),
        places if is_numpy else library.from_numpy(places, "int64", index.device),
        tuple([state.bias for state in states]),
    )
    return Y


def remember(
    X: Any, layers: Sequence[Any], index: Any, activation: Any, layout: Any, whole: IndexedPlan
) -> None:
    """For a call whose plan is `whole`."""
    library, most = whole.backend.library, thresholds.most_choices_to_pick(len(layers))
    if not whole.backend.library.has_views:  # nor the methods that `on_chosen` calls
        return
    if most < 1 or signature(X, index, None) is None or backend_of(index) is not whole.backend:
        return
    if not (library.is_at_hand(index) and 0 < (count := math.prod(index.shape)) <= most):
        return
    states = [layer._state for layer in layers]
    if any(state.key != states[0].key for state in states):
        return
    few, zeros = states[:count], library.zeros(index.shape, "int64", library.device(index))
    plan_frozen_experts(X, few, zeros, None, activation, layout)
    plan = kept_plan(X, few, zeros, activation, layout)
    if plan is not None:
        plans = _entry(layers).plans
        if len(plans) >= _MOST_ENTRIES:
            plans.clear()
        plans[signature(X, index, None), activation, layout] = plan


def _entry(layers: Sequence[Any]) -> _Alike:
    key, known = hash(tuple(layers)), _KNOWN  # the module's names may be gone before a layer is
    entry = known.get(key)
    if entry is None:
        if len(known) >= _MOST_ENTRIES:
            known.clear()
        references = [weakref.ref(layer, lambda _: known.pop(key, None)) for layer in layers]
        entry = known[key] = _Alike(references, {})
    return entry
