"""See what 8 and 4 bits would cost a transformers model on your own texts, and save it in 8.

python examples/accelerate.py sentence-transformers/all-MiniLM-L6-v2 texts.txt --save minilm-8bit
python examples/accelerate.py HuggingFaceTB/SmolLM2-135M-Instruct texts.txt
"""

import argparse
import sys
from pathlib import Path

# Or transformers would import this file as Hugging Face's package of the same name.
sys.path[:] = [
    entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent
]

try:
    import torch
    import transformers

    from xplinear.torch import compare, quantize
except ImportError as error:
    sys.exit(f"This example needs {error.name}: pip install . torch transformers")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("texts", type=Path, help="a file with one text a line; 16 are used")
    parser.add_argument("--skip", nargs="*", default=[], help="patterns of modules to keep dense")
    parser.add_argument("--save", metavar="FOLDER", help="where to save the 8-bit model")
    options = parser.parse_args()
    try:
        lines = options.texts.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.texts} as UTF-8: {error}")
    if not (texts := [line for line in lines if line.strip()][:16]):
        parser.error(f"{options.texts} has no text")

    # The class that it was saved from, so that it keeps its head.
    names = transformers.AutoConfig.from_pretrained(options.model).architectures or ["AutoModel"]
    kind = getattr(transformers, names[0], transformers.AutoModel)
    model = kind.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    # One at a time, so that no padding counts as output.
    inputs = [
        tokenizer(text, truncation=True, max_length=128, return_tensors="pt") for text in texts
    ]
    if model.config.is_encoder_decoder:
        inputs = [{**each, "decoder_input_ids": each["input_ids"]} for each in inputs]

    print(compare(model, lambda model: [model(**each)[0] for each in inputs], skip=options.skip))
    if options.save:
        quantize(model, skip=options.skip).save_pretrained(options.save)
        tokenizer.save_pretrained(options.save)
        print(f"Saved. After `import xplinear.torch`, from_pretrained({options.save!r}) opens it.")


if __name__ == "__main__":
    main()
