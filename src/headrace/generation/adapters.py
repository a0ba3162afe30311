"""Adding LoRA adapters to a transformers model or a diffusers pipeline. One that would do nothing is an error."""

import logging
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from peft import PeftConfig
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file
from transformers import PreTrainedModel
from transformers.utils import logging as transformers_logging

from headrace.errors import CheckpointError, HeadraceError, OptionError
from headrace.formats.checkpoint import Checkpoint
from headrace.formats.messages import quote

log = logging.getLogger("headrace")

_WRONG_BASE = "Check that it was trained for this model."
_OTHER_KINDS = {"lokr_": "LoKr", "hada_": "LoHa", "oft_": "OFT"}
"""By how the names of their tensors start."""
_NOISE = re.compile(r"(?i:(high|low)[-_. ]?noise)|(?<![A-Z])(HIGH|LOW)(?![A-Z])|(?i:(?<![a-z])(high|low)$)")
"""How the files of a pair of adapters for Wan 2.2 are told apart. The "low" of "low_angle" does not count."""


def add_loras(
    target: Any,
    loras: Sequence[tuple[str, float, str | None]],
    note: Callable[[str], None] = log.warning,
) -> None:
    """Each LoRA is a folder, a file or a hub name, its scale, and its denoiser or None. All are active afterwards."""
    is_model = isinstance(target, PreTrainedModel)
    if not is_model and not hasattr(target, "load_lora_weights"):
        raise OptionError(f"{type(target).__name__} takes no LoRA. Leave it out.")
    if is_model and any(component for _, _, component in loras):
        raise OptionError("--lora takes COMPONENT= only for a diffusion pipeline.")
    names = [f"adapter{number}" for number in range(len(loras))]
    if not is_model:  # Only its name tells that an adapter is for few steps without guidance.
        names = [re.sub(r"\W", "_", f"{name}_{_stem(lora[0])}_") for name, lora in zip(names, loras, strict=True)]
    for name, (source, scale, component) in zip(names, loras, strict=True):
        if is_model:
            with _one_message(source):
                _add_to_model(target, source, name, scale)
        else:
            _add_to_pipeline(target, source, name, _denoiser_for(target, source, component, note))
    if is_model:
        target.set_adapter(names)
    else:
        target.set_adapters(names, [scale for _, scale, _ in loras])


def _stem(source: str) -> str:
    return os.path.basename(os.path.normpath(source)).removesuffix(".safetensors")


@contextmanager
def _one_message(source: str) -> Iterator[None]:
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()  # Its table of keys would come before our message.
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Already found a `peft_config`")  # Several adapters are what we want.
            yield
    except (HeadraceError, ImportError):
        raise
    except Exception as error:  # The libraries meet a bad adapter with errors of every kind.
        cause = " ".join(str(error).split())[:400]
        if "ignore_mismatched_sizes" in cause:  # All that transformers says, apart from that table.
            cause = f"its shapes are not the model's. {_WRONG_BASE}"
        raise CheckpointError(f"{source}: the LoRA cannot be applied: {cause}") from error
    finally:
        transformers_logging.set_verbosity(verbosity)


def _add_to_model(model: Any, source: str, name: str, scale: float) -> None:
    if os.path.isfile(source):
        folder = os.path.dirname(os.path.abspath(source))
        if not os.path.isfile(os.path.join(folder, "adapter_config.json")):
            raise CheckpointError(f"{source}: a language model's LoRA needs its adapter_config.json beside it.")
        config = PeftConfig.from_pretrained(folder)
        report = model.load_adapter(adapter_name=name, peft_config=config, adapter_state_dict=load_file(source))
    else:
        report = model.load_adapter(source, adapter_name=name)

    if report.unexpected_keys:
        raise CheckpointError(f"{source}: tensor {quote(min(report.unexpected_keys))} matches no module. {_WRONG_BASE}")
    # Some versions of transformers also report the tensors of the adapters that were loaded before.
    if missing := [key for key in report.missing_keys if name in key.split(".")]:
        raise CheckpointError(f"{source}: there is no tensor for {quote(min(missing))}. {_WRONG_BASE}")
    if scale != 1:
        layers = [layer for layer in model.modules() if isinstance(layer, LoraLayer) and name in layer.scaling]
        if not layers:
            raise OptionError(f"{source}: this adapter is not a LoRA, so it takes no scale.")
        for layer in layers:
            layer.set_scale(name, scale)


def _denoiser_for(pipeline: Any, source: str, named: str | None, note: Callable[[str], None]) -> str | None:
    """The two denoisers of a pipeline have the same names and shapes, so an adapter for one also fits the other."""
    from headrace.integrations.diffusers.components import denoisers_of

    denoisers = list(denoisers_of(pipeline))
    if named is not None and named not in denoisers:
        raise OptionError(f"--lora {named}=: name a denoiser of this pipeline ({', '.join(denoisers)}), or none.")
    if named is not None or len(denoisers) < 2:
        return named or next(iter(denoisers), None)
    levels = {"".join(groups).lower() for groups in _NOISE.findall(_stem(source))}
    if len(levels) == 1 and denoisers == ["transformer", "transformer_2"]:
        denoiser = denoisers[levels == {"low"}]
        note(f"{source} goes on {denoiser}, the {levels.pop()}-noise denoiser, as its name says.")
        return denoiser
    choices = " or ".join(f"--lora {name}={source}" for name in denoisers)
    raise OptionError(f"This pipeline has two denoisers. Say which the LoRA is for: {choices}. For both, give both.")


def _add_to_pipeline(pipeline: Any, source: str, name: str, denoiser: str | None) -> None:
    second = {} if denoiser in (None, "transformer", "unet") else {f"load_into_{denoiser}": True}
    kind = _other_kind(source)
    refusal = f"{source} is a {kind} adapter, which diffusers cannot apply to {type(pipeline).__name__}. Use a LoRA."
    try:
        with _one_message(source):
            pipeline.load_lora_weights(source, adapter_name=name, **second)
    except CheckpointError as error:
        if kind:
            raise CheckpointError(refusal) from error
        raise
    holders = [component for component, names in pipeline.get_list_adapters().items() if name in names]
    # diffusers drops the tensors that it does not know, and applies the rest.
    if kind and kind.upper() not in (getattr(pipeline, holder).peft_config[name].peft_type for holder in holders):
        raise CheckpointError(refusal)
    if not holders or (second and denoiser not in holders):
        raise CheckpointError(f"{source}: the LoRA matches no module of {type(pipeline).__name__}. {_WRONG_BASE}")


def _other_kind(source: str) -> str | None:
    """The kind of an adapter in a file or folder, unless it is a LoRA."""
    files = [Path(source)] if os.path.isfile(source) else list(Path(source).glob("*.safetensors"))
    parts = {part for name in Checkpoint(files[0]) for part in name.split(".")} if len(files) == 1 else ()
    return next((kind for start, kind in _OTHER_KINDS.items() if any(part.startswith(start) for part in parts)), None)
