"""Small random transformers models, each with a padded batch."""

import torch
import transformers

VOCABULARY = 120
_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_ENCODER = _SIZES | {"num_attention_heads": 4, "initializer_range": 0.1}
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = _ENCODER | _TOKENS | {"num_key_value_heads": 2, "head_dim": 16}
_WINDOWED = _DECODER | {"sliding_window": 4}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_T5 = {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4}
_WHISPER = {"d_model": 64, "num_mel_bins": 8, "max_source_positions": 10} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 96}.items()
}
_START = {"decoder_start_token_id": 1}

MODELS = {
    "llama": ("LlamaForCausalLM", _DECODER | {"tie_word_embeddings": True}),
    "gpt2": ("GPT2LMHeadModel", _TOKENS | {"n_embd": 64, "n_layer": 2, "n_head": 4}),
    "bert": ("BertForMaskedLM", _ENCODER | _TOKENS),
    "t5": ("T5ForConditionalGeneration", _T5 | _TOKENS | _START),
    "vit": ("ViTForImageClassification", _ENCODER | {"image_size": 16, "patch_size": 4}),
    "whisper": ("WhisperForConditionalGeneration", _WHISPER | _TOKENS | _START),
    "mixtral": ("MixtralForCausalLM", _WINDOWED | _EXPERTS),
    # A soft cap that bites, and a tied table that scales its rows.
    "gemma2": ("Gemma2ForCausalLM", _WINDOWED | {"attn_logit_softcapping": 0.1}),
    # Sinks, and experts that are transposed and interleaved, with biases.
    "gpt_oss": ("GptOssForCausalLM", _WINDOWED | _EXPERTS),
}
DECODERS = ["llama", "gpt2", "mixtral", "gemma2", "gpt_oss"]


def build(name, **settings):
    torch.manual_seed(0)
    kind = getattr(transformers, MODELS[name][0])
    model = kind(kind.config_class(**MODELS[name][1] | settings)).eval()
    for key, parameter in model.named_parameters():
        if key.endswith(("bias", "sinks")):  # zeros would hide a mistake
            parameter.data.normal_(std=0.1)
    return model


def inputs(name, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(3, VOCABULARY, (3, 9), generator=generator)
    is_token = (torch.arange(9) < torch.tensor([[9], [4], [7]])).long()
    if name == "vit":
        return {"pixel_values": torch.randn(3, 3, 16, 16, generator=generator).to(dtype)}
    if name == "whisper":
        sound = torch.randn(3, 8, 20, generator=generator).to(dtype)
        return {"input_features": sound, "decoder_input_ids": tokens}
    batch = {
        "input_ids": tokens,
        "attention_mask": is_token.flip(1) if name in DECODERS else is_token,
    }
    return batch | {"decoder_input_ids": tokens[:, :5]} if name == "t5" else batch


def logits(model, name, **options):
    return model(**inputs(name, model.dtype), **options).logits
