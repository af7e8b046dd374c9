"""Convert a transformers model with one line, and compare its speed, memory and results.

python examples/accelerate.py sentence-transformers/all-MiniLM-L6-v2
python examples/accelerate.py HuggingFaceTB/SmolLM2-360M-Instruct --storage int4

The default, freeze(model, "int8_rotated", quantize_inputs=True), is the one to try first.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

# Or transformers would import this file as Hugging Face's package of the same name.
sys.path[:] = [
    entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent
]

try:
    import torch
    import transformers

    from xplinear.torch import accelerate, freeze
except ImportError as error:
    sys.exit(f"This example needs {error.name}: pip install . torch transformers")

TEXT = (
    "A ferry leaves the harbour every morning at six. It carries post, fresh bread and a few "
    "sleepy passengers to the islands, where the school has eleven pupils and the shop opens "
    "only when the boat is in. In winter the crossing can take twice as long, and the captain "
    "keeps a kettle on the bridge for anyone who feels the cold. Nobody remembers a day when "
    "it did not sail, although the oldest islanders still talk about the year the sea froze."
)
BATCH = 16


class Measurement(NamedTuple):
    seconds: dict[str, float]  # by task
    output: torch.Tensor  # logits, or the last hidden state
    embeddings: torch.Tensor | None = None  # a sentence encoder's, of a batch


def load(source: str, dtype: str) -> tuple[Any, dict[str, torch.Tensor]]:
    """The model as it was saved, and an input of its kind."""
    config = transformers.AutoConfig.from_pretrained(source)
    kind = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)
    model = kind.from_pretrained(source, dtype=dtype).eval()
    torch.manual_seed(0)
    if model.main_input_name == "input_ids":
        inputs = {"input_ids": tokens(source, model)}
    elif model.main_input_name == "pixel_values":
        side = getattr(config, "image_size", 224)
        shape = (side, side) if isinstance(side, int) else side
        inputs = {"pixel_values": torch.randn(1, getattr(config, "num_channels", 3), *shape)}
    elif model.main_input_name == "input_values":
        inputs = {"input_values": torch.randn(1, 32_000)}
    elif model.main_input_name == "input_features" and hasattr(config, "num_mel_bins"):
        frames = 2 * config.max_source_positions
        inputs = {"input_features": torch.randn(1, config.num_mel_bins, frames)}
    else:
        raise ValueError(f"this example cannot make its {model.main_input_name}")
    if config.is_encoder_decoder:
        start = getattr(config, "decoder_start_token_id", None) or 0
        inputs["decoder_input_ids"] = torch.full((1, 1), start)
    return model, {k: X.to(model.dtype) if X.is_floating_point() else X for k, X in inputs.items()}


def tokens(source: str, model: Any) -> torch.Tensor:
    config = model.config.get_text_config()
    try:
        found = transformers.AutoTokenizer.from_pretrained(source)(TEXT)["input_ids"]
    except (OSError, ValueError, TypeError):
        found = []
    if len(found) < 8 or len(set(found)) < 8 or max(found) >= config.vocab_size:
        print("It has no tokenizer, so the input is random tokens.", file=sys.stderr)
        found = torch.randint(config.vocab_size, (64,)).tolist()
    return torch.tensor([found[: getattr(config, "max_position_embeddings", 512) // 2]])


def is_language_model(model: Any, inputs: dict[str, torch.Tensor]) -> bool:
    return model.can_generate() and list(inputs) == ["input_ids"]


def is_sentence_encoder(model: Any, inputs: dict[str, torch.Tensor]) -> bool:
    return model.base_model is model and list(inputs) == ["input_ids"]


def passages(ids: torch.Tensor) -> dict[str, torch.Tensor]:
    """A padded batch of the text's beginnings, from half of it to all."""
    lengths = torch.linspace(ids.shape[1] / 2, ids.shape[1], BATCH)[:, None]
    mask = (torch.arange(ids.shape[1]) < lengths).long()
    return {"input_ids": ids.repeat(BATCH, 1), "attention_mask": mask}


def median_seconds(task: Callable[[], Any], repeats: int) -> float:
    def once() -> float:
        start = time.perf_counter()
        task()
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(repeats))


@torch.inference_mode()
def measure(model: Any, inputs: dict[str, torch.Tensor], count: int, repeats: int) -> Measurement:
    output = model(**inputs)[0].float()  # which also warms the model up
    name = f"{inputs['input_ids'].numel()} tokens at once" if "input_ids" in inputs else "one input"
    seconds = {name: median_seconds(lambda: model(**inputs), repeats)}
    if is_language_model(model, inputs):
        first = inputs["input_ids"][:, :1]
        options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
        whole = median_seconds(lambda: model.generate(first, **options), repeats)
        seconds["a generated token"] = whole / count
    if not is_sentence_encoder(model, inputs):
        return Measurement(seconds, output)
    batch = passages(inputs["input_ids"])
    embeddings = (model(**batch)[0].float() * batch["attention_mask"][..., None]).sum(1)
    seconds[f"a batch of {BATCH} texts"] = median_seconds(lambda: model(**batch), repeats)
    return Measurement(seconds, output, embeddings)


def perplexity(logits: torch.Tensor, ids: torch.Tensor) -> float:
    return torch.nn.functional.cross_entropy(logits[0, :-1], ids[0, 1:]).exp().item()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face hub, or a folder")
    storages = ["dense", "packed", "float16", "bfloat16", "int8_rotated", "int8", "int4"]
    meaning = "dense calls accelerate, packed calls freeze with no storage (default: %(default)s)"
    add("--storage", choices=storages, default="int8_rotated", help=meaning)
    add("--exact-inputs", action="store_true", help="an integer storage without quantize_inputs")
    add("--embeddings", action="store_true", help="freeze the token tables too")
    add("--dtype", choices=["float32", "bfloat16"], default="float32", help="default: float32")
    add("--skip", nargs="+", default=[], metavar="PATTERN", help="modules to leave alone")
    add("--tokens", type=int, default=16, help="to generate (default: 16)")
    add("--repeats", type=int, default=3, help="of each timing (default: 3)")
    options = parser.parse_args()
    if min(options.tokens, options.repeats) < 1:
        parser.error("--tokens and --repeats must be 1 or more")
    transformers.logging.set_verbosity_error()
    try:
        model, inputs = load(options.model, options.dtype)
    except (OSError, ValueError) as error:
        sys.exit(f"The model {options.model} could not be loaded: {error}")

    before = measure(model, inputs, options.tokens, options.repeats)
    try:
        if options.storage == "dense":
            report = accelerate(model, skip=options.skip)
        else:
            storage = None if options.storage == "packed" else options.storage
            rounds = options.storage.startswith("int") and not options.exact_inputs
            choices = {"skip": options.skip, "embeddings": options.embeddings}
            report = freeze(model, storage, quantize_inputs=rounds, **choices)
    except ValueError as error:
        sys.exit(str(error))
    print(report, end="\n\n", flush=True)
    after = measure(model, inputs, options.tokens, options.repeats)

    def row(label: str, old: float, new: float, remark: str) -> None:
        print(f"{label:28}{old:10.2f}{new:10.2f}   {remark}")

    print(f"{'':28}{'before':>10}{'after':>10}")
    for task, old in before.seconds.items():
        new = after.seconds[task]
        row(f"{task}, ms", 1e3 * old, 1e3 * new, f"{old / new:.2f}x the speed")
    old, new = report.bytes_before / 1e6, report.bytes_after / 1e6
    row("weights, MB", old, new, f"{new / old:.2f}x the memory")
    if is_language_model(model, inputs):
        old, new = (perplexity(each.output, inputs["input_ids"]) for each in (before, after))
        row("perplexity", old, new, f"{new / old - 1:+.1%}")
        same = (before.output.argmax(-1) == after.output.argmax(-1)).float().mean()
        print(f"\nThe likeliest next token is the same at {same:.0%} of positions.", end="")
    cosine = torch.cosine_similarity(before.output.double(), after.output.double(), dim=-1).mean()
    print(f"\nAgreement of the outputs: mean cosine {cosine:.6f}.")
    if before.embeddings is not None:
        least = torch.cosine_similarity(before.embeddings.double(), after.embeddings.double()).min()
        print(f"Of the {BATCH} texts' mean-pooled embeddings: least cosine {least:.6f}.")


if __name__ == "__main__":
    main()
