"""One row through all the layers of a language model, with other array work between them.

Unlike a repeated call, each layer finds its weights in main memory and its own code cold.
"""

import functools
import itertools
import pickle
import time
from dataclasses import dataclass

from ..harness import contenders
from ..harness.cases import Attention, Case, Linear
from ..harness.comparison import Call, Reading, Reporting
from ..harness.formulas import Array
from ..harness.libraries import Library

# SmolLM2-360M: Q, K and V; attention's output; gate, up and down. Then the vocabulary.
_BLOCK = [(960, 960), (960, 320), (960, 320), (960, 960), (960, 2560), (960, 2560), (2560, 960)]
_ATTENTION, _LAYERS_BEFORE_ATTENTION = Attention(1, 32, heads=15), 3
_SECONDS_BETWEEN = {"numpy": 50e-6, "torch": 200e-6}


@dataclass(frozen=True)
class Stack(Case):
    blocks: int = 32
    vocabulary: int = 49152
    patience = 6

    @property
    def label(self) -> str:
        return f"{len(self.layers)} layers, {self.storage or self.dtype}"

    @property
    def layers(self) -> list[Linear]:
        shapes = [*_BLOCK * self.blocks, (960, self.vocabulary)]
        return [Linear((1,), n, m, bias=False, storage=self.storage) for n, m in shapes]

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)

    def answers(self) -> list[Array]:
        return [shape.answers()[0] for shape in dict.fromkeys(self.layers)]


def frozen_layers(case: Stack, library: Library) -> Call:
    """Reports only the time inside the layers' calls."""
    import xplinear

    xp, inputs, pickles = library.xp, {}, {}
    for shape in dict.fromkeys(case.layers):
        inputs[shape], W, _ = map(library.send, shape.operands())
        pickles[shape] = pickle.dumps(xplinear.Linear(W).freeze(case.storage))
    # Unpickling gives each layer memory of its own, much sooner than freezing does.
    steps = [(pickle.loads(pickles[shape]), inputs[shape]) for shape in case.layers]
    last_of_each_shape = {shape: index for index, shape in enumerate(case.layers)}.values()
    way = contenders.torch_attention if xp.__name__ == "torch" else contenders.attention_in_place
    attend = way(_ATTENTION, library, *map(library.send, _ATTENTION.operands()))
    # The pieces of a norm, a gate and a residual sum. As in a model, only attention is threaded.
    mean = functools.partial(xp.mean, axis=-1, keepdims=True)
    work = itertools.cycle([xp.square, mean, lambda Y: Y / 3, lambda Y: Y * Y, lambda Y: Y + Y])
    gap, now = _SECONDS_BETWEEN[xp.__name__], time.perf_counter

    def run() -> tuple[list[Array], Reading]:
        results, inside, began = [], 0.0, now()
        for count, (layer, X) in enumerate(steps, 1):
            start = now()
            Y = layer(X)
            inside += (end := now()) - start
            results.append(Y)
            if count % len(_BLOCK) == _LAYERS_BEFORE_ATTENTION:
                attend()
            # By the clock, so that the gap is the same on every CPU.
            while count < len(steps) and now() < end + gap:
                next(work)(Y)
        between = 1e6 * (now() - began - inside) / len(steps)
        reading = {"seconds": inside, "µs between calls": between}
        return [results[index] for index in last_of_each_shape], reading

    return Reporting(run)
