"""`indexed_linear` on labelled operands."""

import numpy as np
import pandas as pd
import pytest
from indexed_reference import operands

from xplinear import Linear, indexed_linear


def test_tables_give_what_arrays_do_and_their_labels_are_compared():
    X, W, index, b = operands((4,), (4,), n=3)
    table = pd.DataFrame(X, index=list("pqrs"), columns=list("abc"))
    chosen = pd.Series(index, index=table.index)
    found = indexed_linear(table, W, chosen, pd.DataFrame(b))
    np.testing.assert_array_equal(found, indexed_linear(X, W, index, b))
    with pytest.raises(ValueError, match="row labels differ"):
        indexed_linear(table, W, chosen[::-1])
    layers = tuple(Linear(pd.DataFrame(w, columns=list("cba"))).freeze() for w in W)
    with pytest.raises(ValueError, match="feature labels differ"):
        indexed_linear(table, layers, index)


@pytest.mark.parametrize(("axis", "kind"), [("columns", "feature"), ("index", "output")])
@pytest.mark.parametrize("experts", [3, 30])
def test_experts_whose_labels_disagree_are_refused_beside_plain_rows(axis, kind, experts):
    def expert(labels):
        return Linear(pd.DataFrame(np.eye(3), **{axis: list(labels)})).freeze()

    X, index = np.ones((1, 3)), np.array([1])
    alike = tuple(expert("abc") for _ in range(experts))
    for _ in range(2):  # the second call finds a plan
        np.testing.assert_array_equal(indexed_linear(X, alike, index), X)
    with pytest.raises(ValueError, match=rf"{kind} labels differ.*W\[{experts - 1}\]"):
        indexed_linear(X, (*alike[:-1], expert("cba")), index)
