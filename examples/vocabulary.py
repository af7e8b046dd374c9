"""A chat model's tokenizer and template, and how to build them from a GGUF file's metadata."""

import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import jinja2.sandbox
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

Message = dict[str, str]  # a "role" and its "content"

# Files often name only one of the tokens with which their model ends a reply.
_ENDS = ("<|eot_id|>", "<|im_end|>", "<|end|>", "<|end_of_text|>", "<|endoftext|>")
# A model without a template continues the text.
_PLAIN_TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}"

# How text is split into words before any merge, by the name that GGUF gives the rule.
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SYMBOLS, _CONTRACTIONS = r" ?[^\s\p{L}\p{N}]+", "'s|'t|'re|'ve|'m|'ll|'d"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = rf"{_CONTRACTIONS}| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"
_LLAMA3 = rf"(?i:{_CONTRACTIONS})|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_SPLITS = {
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    "llama-bpe": [_LLAMA3],
    "llama3": [_LLAMA3],
    "tekken": [rf"{_CASED_WORDS}|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"],
}
# These take a word that is a token whole, and begin every text with a token.
_LIKE_LLAMA3 = ("llama-bpe", "llama3", "tekken")


@dataclass
class Vocabulary:
    tokenizer: Tokenizer
    template: str | None
    begin: int | None
    end: int | None
    adds_begin: bool
    other_ends: Iterable[int | None] = ()

    def __post_init__(self) -> None:
        ends = {self.end, *self.other_ends, *map(self.tokenizer.token_to_id, _ENDS)}
        self.ends = ends - {None}

    def encode(self, text: str) -> list[int]:
        tokens: list[int] = self.tokenizer.encode(text, add_special_tokens=False).ids
        if self.adds_begin and self.begin is not None and tokens[:1] != [self.begin]:
            return [self.begin, *tokens]
        return tokens

    def prompt(self, messages: list[Message]) -> list[int]:
        """The tokens of a conversation, up to where the model's reply starts."""
        # The template is a program from a downloaded file.
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        named = {"bos_token": self.begin, "eos_token": self.end}
        try:
            text = sandbox.from_string(self.template or _PLAIN_TEMPLATE).render(
                messages=messages,
                add_generation_prompt=True,
                raise_exception=_refuse,
                strftime_now=time.strftime,
                **{k: self.tokenizer.id_to_token(t) for k, t in named.items() if t is not None},
            )
        except jinja2.TemplateError as error:
            _refuse(str(error))
        return self.encode(text)

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """A piece of text for each token: empty while a character's bytes are incomplete."""
        stream = decoders.DecodeStream(skip_special_tokens=True)
        for token in tokens:
            yield stream.step(self.tokenizer, token) or ""


def from_metadata(fields: dict[str, Any]) -> Vocabulary:
    """`fields` are a GGUF file's, by name."""
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in fields.items()}
    builders = {"gpt2": _byte_pairs, "llama": _sentence_pieces}
    if own.get("model") not in builders:
        sys.exit(f"The file's tokenizer is {own.get('model')!r}. Valid values: gpt2, llama.")
    tokenizer = builders[own["model"]](own)
    for token, kind in zip(own["tokens"], own.get("token_type", ()), strict=False):
        if kind in (TokenType.CONTROL, TokenType.USER_DEFINED):
            added = AddedToken(token, normalized=False, special=kind == TokenType.CONTROL)
            tokenizer.add_tokens([added])
    usually_begins = own["model"] == "llama" or own.get("pre") in _LIKE_LLAMA3
    return Vocabulary(
        tokenizer,
        fields.get("tokenizer.chat_template"),
        own.get("bos_token_id"),
        own.get("eos_token_id"),
        own.get("add_bos_token", usually_begins),
        [own.get("eot_token_id"), own.get("eom_token_id")],
    )


def _byte_pairs(own: dict[str, Any]) -> Tokenizer:
    rule = own.get("pre", "gpt-2")
    if rule not in _SPLITS:
        print(f"Words are split as in GPT-2, since the rule {rule!r} is unknown.", file=sys.stderr)
    ids = {token: index for index, token in enumerate(own["tokens"])}
    merges = [tuple(merge.split(" ", 1)) for merge in own["merges"]]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=rule in _LIKE_LLAMA3))
    splits = [pre_tokenizers.Split(Regex(each), "isolated") for each in _SPLITS.get(rule, [_GPT2])]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentence_pieces(own: dict[str, Any]) -> Tokenizer:
    """The file lists no merges: any two pieces that make a third merge, the best score first."""
    ids = {token: index for index, token in enumerate(own["tokens"])}
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=lambda token: -own["scores"][ids[token]])
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in ids and token[cut:] in ids
    ]
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    spaces = int(own.get("add_space_prefix", True))
    steps = [normalizers.Prepend("▁")] * spaces + [normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", spaces, 0)])
    return tokenizer


def _refuse(message: str) -> NoReturn:
    sys.exit(f"The model's chat template refuses the conversation: {message}")
