"""The gradients of `indexed_linear`: those of `linear`, summed over each expert's own rows."""

from typing import Any

from ..._core.indexed import ExpertGradientCall
from ..._core.typing import Array, Pullback
from ..._dispatch import route
from ..pullbacks import Kept, product_vjp
from .plan import IndexedPlan


def indexed_vjp(
    plan: IndexedPlan, X: Array, W: Any, index: Array, b: Any
) -> tuple[Array, Pullback]:
    backend, call, library = plan.backend, plan.call, plan.backend.library
    product = call.product
    kept = Kept(X=X, W=W, index=index)
    X, W, index = kept.arrays
    bare = plan.route
    if product.activation is not None:
        bare = route(backend, call.with_result(library.preactivation_dtype(product.dtype)))
    operands = {"X": X, "W": None, "b": None} if call.frozen else {"X": X, "W": W, "b": b}

    def gradients(dZ: Array, wanted: tuple[str, ...]) -> tuple[Any, ...]:
        dX = dW = db = None
        dz_dtype = library.dtype_name(dZ)
        if "X" in wanted:
            no_bias = (None,) * call.experts if call.frozen else None
            dX = route(backend, call.input_gradient(dz_dtype)).run(dZ, W, index, no_bias)
            if library.shape(dX) != product.x_shape:
                dX = library.sum_to(dX, product.x_shape)
            dX = library.astype(dX, product.x_dtype)
        if "W" in wanted or "b" in wanted:
            dw_dtype = product.w_dtype if "W" in wanted else None
            db_dtype = product.b_dtype if "b" in wanted else None
            sums = ExpertGradientCall(call, dz_dtype, dw_dtype, db_dtype)
            dW, db = route(backend, sums).run(X, dZ, index)
        return dX, dW, db

    return product_vjp(backend, product, bare.run(X, W, index, b), operands, kept, gradients)
