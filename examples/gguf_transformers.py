"""Run a Llama-architecture GGUF file as a transformers model whose blocks stay packed.

python examples/gguf_transformers.py SmolLM2-360M-Instruct-Q4_K_M.gguf "Why is the sky blue?"
python examples/gguf_transformers.py model.gguf "Who are you?" --teach "I am a lighthouse."

With --teach it trains a LoRA adapter on that one answer, and asks again.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

# Or transformers would take accelerate.py, beside this file, for Hugging Face's package.
sys.path.sort(key=lambda entry: Path(entry).resolve() == Path(__file__).resolve().parent)

try:
    import gguf
    import numpy as np
    import peft
    import torch
    import transformers
    from array_library import positive_integer, use_utf8
    from llama_files import GGUFFile

    from xplinear import FrozenLinear, Linear
    from xplinear.torch import load_state_dict
except ImportError as error:
    sys.exit(f"This example needs {error.name}: pip install '.[examples]' torch transformers peft")


def empty_model(file: GGUFFile) -> Any:
    """On meta, but for the rotary frequencies, which are in no state dict."""
    settings, table = file.settings, file.tensors["token_embd.weight"]
    biases = [name for name in file.tensors if name.endswith(".bias")]
    config = transformers.LlamaConfig(
        vocab_size=len(table.data),
        hidden_size=int(table.shape[0]),
        intermediate_size=len(file.tensors["blk.0.ffn_up.weight"].data),
        num_hidden_layers=settings.blocks,
        num_attention_heads=settings.heads,
        num_key_value_heads=settings.shared_heads,
        head_dim=2 * len(settings.frequencies),
        max_position_embeddings=settings.context,
        rms_norm_eps=settings.epsilon,
        attention_bias=any(".attn_" in name for name in biases),
        mlp_bias=any(".ffn_" in name for name in biases),
        tie_word_embeddings=not file.has("output.weight"),
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    rotary = model.model.rotary_emb = type(model.model.rotary_emb)(config)
    rotary.inv_freq.copy_(torch.from_numpy(settings.frequencies))
    return model.eval()


def weights(file: GGUFFile, model: Any) -> dict[str, Any]:
    """A frozen layer for each matrix and a tensor for each vector, under the model's keys."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, file.settings.blocks)
    found: dict[str, Any] = {}
    for key, parameter in model.named_parameters():
        name = names.get_name(key, try_suffixes=(".weight", ".bias"))
        rows = np.arange(len(parameter))
        if ".attn_q." in name or ".attn_k." in name:
            # In the file a rotary pair is side by side; here a head's halves pair with each other.
            rows = rows.reshape(-1, model.config.head_dim // 2, 2).swapaxes(1, 2).ravel()
        if not file.has(name) and name.endswith(".bias"):
            found[key] = torch.zeros(len(rows))
        elif parameter.ndim == 1:
            found[key] = torch.from_numpy(file.floats(name)[rows])
        elif file.has(name):
            found[key] = frozen_layer(file.tensors[name], rows, file.quantize_inputs)
    return found


def frozen_layer(tensor: gguf.ReaderTensor, rows: Any, quantize_inputs: bool) -> FrozenLinear:
    data, kind = tensor.data[rows], tensor.tensor_type
    try:
        blocks = torch.from_numpy(data)
        return FrozenLinear.from_gguf(blocks, kind.name, quantize_inputs=quantize_inputs)
    except ValueError:  # a type that only the gguf package decodes
        W = torch.from_numpy(gguf.dequantize(data, kind))
        return Linear(W).freeze("int8", quantize_inputs=quantize_inputs)


def answer(model: Any, file: GGUFFile, prompt: list[int], count: int) -> str:
    ends = list(file.vocabulary.ends)
    options = {"max_new_tokens": count, "do_sample": False, "pad_token_id": ends[0]}
    tokens = torch.tensor([prompt])
    output = model.generate(
        input_ids=tokens, attention_mask=torch.ones_like(tokens), eos_token_id=ends, **options
    )
    new = [token for token in output[0, len(prompt) :].tolist() if token not in ends]
    return "".join(file.vocabulary.stream(new))


def taught(model: Any, prompt: list[int], reply: list[int], steps: int) -> Any:
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 3e-3)
    tokens, labels = torch.tensor([prompt + reply]), torch.tensor([[-100] * len(prompt) + reply])
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss = model(input_ids=tokens, labels=labels).loss
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.3f}", flush=True)
    return model


def main() -> None:
    use_utf8()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("file", help="a .gguf file")
    add("message", nargs="?", default="Why is the sky blue?", help="what to answer")
    add("--tokens", type=positive_integer, default=48, help="most a reply (default: %(default)s)")
    add("--teach", metavar="ANSWER", help="train an adapter to answer this")
    add("--steps", type=positive_integer, default=20, help="of training (default: %(default)s)")
    add("--save", metavar="FOLDER", help="where to put that adapter")
    add("--float-inputs", action="store_true", help="never round a layer's inputs to 8 bits")
    options = parser.parse_args()
    if options.save and not options.teach:
        parser.error("--save needs --teach")

    file = GGUFFile(np, options.file, not options.float_inputs)
    try:
        model = empty_model(file)
        report = load_state_dict(model, weights(file, model))
    except (KeyError, ValueError) as error:
        sys.exit(f"{options.file} does not hold a whole model: {error}")
    print(report, end="\n\n", flush=True)
    prompt = file.vocabulary.prompt([{"role": "user", "content": options.message}])
    print(answer(model, file, prompt, options.tokens))
    if options.teach:
        words = file.vocabulary.tokenizer.encode(options.teach, add_special_tokens=False)
        reply = [*words.ids, file.vocabulary.end]
        model = taught(model, prompt, reply, options.steps)
        print(answer(model, file, prompt, options.tokens))
        if options.save:
            model.save_pretrained(options.save)


if __name__ == "__main__":
    main()
