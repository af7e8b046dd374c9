"""Chat with a Llama-architecture model, straight from the quantized weights of a GGUF file.

python examples/chat.py "Why is the sky blue?"
python examples/chat.py --model SmolLM2-360M-Instruct-Q4_K_M.gguf

Without a message it holds a conversation, a line a turn, until the input ends.
"""

import argparse
import math
import sys
import time
from collections.abc import Iterator

import numpy as np
import safetensors.numpy
from array_library import namespace, parser_with_backend, positive_integer
from llama import CONTEXT, MODEL, Llama
from vocabulary import Message


def fitted_prompt(model: Llama, messages: list[Message], room: int) -> list[int]:
    """Drops the oldest turns from `messages`, if that is needed to leave `room` for a reply."""
    first = int(messages[0]["role"] == "system")
    prompt = model.vocabulary.prompt(messages)
    while len(prompt) + room > model.context and len(messages) > first + 1:
        del messages[first : first + 2]
        prompt = model.vocabulary.prompt(messages)
    if not 0 < len(prompt) <= model.context:
        sys.exit(
            f"The prompt has {len(prompt)} tokens, but needs 1 to {model.context} (--context)."
        )
    return prompt


def reply(model: Llama, prompt: list[int], *options: object) -> str:
    """Print the reply as it comes, and then how fast it came. `options` are `generate`'s."""
    pieces, times = [], [time.perf_counter()]
    for piece in model.vocabulary.stream(model.generate(prompt, *options)):
        print(piece, end="", flush=True)
        pieces.append(piece)
        times.append(time.perf_counter())
    print(flush=True)
    if len(pieces) > 1:
        wait, rate = times[1] - times[0], (len(pieces) - 1) / (times[-1] - times[1])
        note = f"first token after {wait:.2f} s, then {rate:.1f} a second"
        print(
            f"[{len(pieces)} tokens: {note}; weights: {model.nbytes / 1e6:.0f} MB]", file=sys.stderr
        )
    return "".join(pieces)


def typed_lines() -> Iterator[str]:
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()


def parsed_options() -> argparse.Namespace:
    parser = parser_with_backend(__doc__)
    add = parser.add_argument
    add("words", nargs="*", metavar="message", help="what to answer; a .gguf file is the model")
    add("--model", default=MODEL, help="GGUF file, hub name or folder (default: %(default)s)")
    add("--system", help="instructions that precede the conversation")
    add("--tokens", type=positive_integer, default=256, help="most a reply (default: %(default)s)")
    add("--context", type=positive_integer, default=CONTEXT, help="tokens (default: %(default)s)")
    add("--temperature", type=float, default=0, help="0, the default, takes the likeliest token")
    add("--seed", type=int, help="makes sampling repeatable")
    add(
        "--storage",
        choices=["float32", "float16", "bfloat16", "int8", "int8_rotated", "int4"],
        default="int8",
        help="for a model that is not a GGUF file (default: %(default)s)",
    )
    add("--float-inputs", action="store_true", help="never round a layer's inputs to 8 bits")
    add("--adapters", metavar="FILE", help="what lora.py saved for this model")
    options = parser.parse_intermixed_args()
    for name in ("temperature", "seed"):
        if not 0 <= (value := getattr(options, name) or 0) < math.inf:
            parser.error(f"--{name} is {value}, but must be finite and 0 or more")
    if options.model == MODEL and options.words and options.words[0].lower().endswith(".gguf"):
        options.model = options.words.pop(0)
    return options


def main() -> None:
    options = parsed_options()
    storage = None if options.storage == "float32" else options.storage
    xp, rng = namespace(options.backend), np.random.default_rng(options.seed)
    model = Llama(xp, options.model, storage, not options.float_inputs, options.context)
    if options.adapters:
        try:
            model.adapt(safetensors.numpy.load_file(options.adapters))
        except Exception as error:  # safetensors raises nothing narrower
            sys.exit(f"{options.adapters} holds no adapters for this model: {error}")
    messages = [{"role": "system", "content": options.system}] if options.system else []
    for text in [" ".join(options.words)] if options.words else typed_lines():
        messages.append({"role": "user", "content": text})
        prompt = fitted_prompt(model, messages, min(options.tokens, model.context // 2))
        answer = reply(model, prompt, options.tokens, options.temperature, rng)
        messages.append({"role": "assistant", "content": answer})


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
