"""examples/chat.py against llama.cpp, on files from llama.cpp's own converter and quantizer.

It needs llama-cpp-python, and the folder of files that `python -m benchmarks --only 'chat-*'` uses.
"""

import llama
import numpy as np
import pytest
from array_library import namespace

from benchmarks.models import chat

llama_cpp = pytest.importorskip("llama_cpp", reason="llama-cpp-python takes minutes to build")

TEXT = "<|im_start|>user\nIn 1969,  two astronauts' café ☕\n\nwalked on the Moon. Who were they?"


def log_softmax(logits):
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


# llama.cpp rounds inputs to 8 bits for quantized weights, and to float16 for the others.
@pytest.mark.parametrize(("kind", "nats"), [("F16", 1e-4), ("Q4_K_M", 0.01), ("Q4_0", 0.01)])
def test_tokens_and_logits_agree(kind, nats):
    path = str(chat.model_file("135M", kind))
    theirs = llama_cpp.Llama(path, n_ctx=512, logits_all=True, verbose=False)
    tokens = theirs.tokenize(TEXT.encode(), special=True)
    theirs.eval(tokens)
    expected = log_softmax(theirs.scores[: len(tokens)])
    for quantize_inputs in (False, True):
        ours = llama.Llama(namespace("numpy"), path, quantize_inputs=quantize_inputs)
        assert ours.vocabulary.encode(TEXT) == tokens
        found = log_softmax(ours.logits(ours.read(tokens)))
        assert (np.exp(expected) * (expected - found)).sum(axis=-1).mean() < nats
