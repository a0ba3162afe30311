"""The passes that are timed. Each function takes a model and a device, and returns the step."""

import copy

import torch

from benchmarks.spec import Step


def token_ids(model: torch.nn.Module, device: str, count: int, batch: int = 1) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(model.config.vocab_size, (batch, count), generator=generator).to(device)


def prompt(model: torch.nn.Module, device: str, tokens: int = 64, logits_to_keep: int = 1) -> Step:
    """Reads a prompt, as the first step of `generate` does."""
    ids = token_ids(model, device, tokens)
    return torch.no_grad()(lambda: model(input_ids=ids, use_cache=True, logits_to_keep=logits_to_keep).logits)


def _prefill(model: torch.nn.Module, ids: torch.Tensor) -> tuple[str, object]:
    """The KV cache, and the name of the argument that takes it, which transformers has changed."""
    with torch.no_grad():
        output = model(input_ids=ids, use_cache=True, logits_to_keep=1)
    name = "cache" if "cache" in list(output) else "past_key_values"
    return name, output[name]


def decode(model: torch.nn.Module, device: str, context: int = 16, batch: int = 1) -> Step:
    """Decodes a token with a KV cache, and takes it back so that every pass is the same."""
    ids = token_ids(model, device, context + 1, batch)
    name, cache = _prefill(model, ids[:, :-1])

    @torch.no_grad()
    def step() -> torch.Tensor:
        logits = model(input_ids=ids[:, -1:], use_cache=True, **{name: cache}).logits
        cache.crop(-1)
        return logits

    return step


def decode_along(model: torch.nn.Module, device: str, text: list[int] | None = None, context: int = 16) -> Step:
    """Decodes the token at a position of a text, random unless given. The same token again would find its experts."""
    ids = token_ids(model, device, 64) if text is None else torch.tensor([text], device=device)
    name, whole = _prefill(model, ids)

    @torch.no_grad()
    def step(position: int) -> torch.Tensor:
        at = context + position % (ids.shape[1] - context)
        cache = copy.copy(whole)
        cache.layers = [copy.copy(layer) for layer in whole.layers]
        cache.crop(at - ids.shape[1])
        return model(input_ids=ids[:, at : at + 1], use_cache=True, **{name: cache}).logits

    return step


def generate(model: torch.nn.Module, device: str, text: list[int], tokens: int) -> Step:
    """Reads a prompt and continues it greedily."""
    ids = torch.tensor([text], device=device)
    settings = {"do_sample": False, "min_new_tokens": tokens, "max_new_tokens": tokens}
    return lambda: model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **settings)


def encode_and_decode(model: torch.nn.Module, device: str, tokens: int = 256, answer: int = 16) -> Step:
    """A whole pass of an encoder-decoder, over a text or over the 30 seconds of sound that Whisper always takes."""
    if model.main_input_name == "input_ids":
        source = token_ids(model, device, tokens)
    else:
        source = _noise(model, device, 1, model.config.num_mel_bins, 2 * model.config.max_source_positions)
    inputs = {model.main_input_name: source, "decoder_input_ids": token_ids(model, device, answer)}
    return torch.no_grad()(lambda: model(**inputs).logits)


def decode_encoded(model: torch.nn.Module, device: str, context: int = 16) -> Step:
    """A token from an encoder-decoder's decoder, while the encoder rests."""
    encoded, ids = _noise(model, device, 1, context, model.config.d_model), token_ids(model, device, 1)
    return torch.no_grad()(lambda: model(encoder_outputs=(encoded,), decoder_input_ids=ids).logits)


def classify(model: torch.nn.Module, device: str, images: int = 1) -> Step:
    pixels = _noise(model, device, images, 3, 224, 224)
    return torch.no_grad()(lambda: model(pixel_values=pixels).logits)


def _noise(model: torch.nn.Module, device: str, *shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, model.dtype)


def flux(model: torch.nn.Module, device: str, image_tokens: int, text_tokens: int) -> Step:
    config = model.config
    return _denoise(
        model,
        device,
        hidden_states=(1, image_tokens, config.in_channels),
        encoder_hidden_states=(1, text_tokens, config.joint_attention_dim),
        pooled_projections=(1, config.pooled_projection_dim),
        img_ids=(image_tokens, 3),
        txt_ids=(text_tokens, 3),
    )


def wan(model: torch.nn.Module, device: str, frames: int, height: int = 480, width: int = 832) -> Step:
    config = model.config
    return _denoise(
        model,
        device,
        hidden_states=(1, config.in_channels, (frames - 1) // 4 + 1, height // 8, width // 8),
        encoder_hidden_states=(1, 512, config.text_dim),
    )


def _denoise(model: torch.nn.Module, device: str, **shapes: tuple[int, ...]) -> Step:
    generator = torch.Generator().manual_seed(0)
    inputs = {
        name: torch.randn(shape, generator=generator).to(device, torch.bfloat16) for name, shape in shapes.items()
    }
    timestep = torch.tensor([0.5], device=device)
    return torch.no_grad()(lambda: model(**inputs, timestep=timestep, return_dict=False)[0])
