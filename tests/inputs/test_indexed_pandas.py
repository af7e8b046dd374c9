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
