"""Adding LoRA adapters to a transformers model or a diffusers pipeline. One that would do nothing is an error."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from peft import PeftConfig
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file
from transformers import PreTrainedModel
from transformers.utils import logging as transformers_logging

from headrace.errors import CheckpointError, HeadraceError, OptionError
from headrace.formats.messages import quote

_WRONG_BASE = "Check that it was trained for this model."


def add_loras(target: Any, loras: Sequence[tuple[str, float]]) -> None:
    """Each LoRA is a folder, a file or a hub name, and its scale. All of them are active afterwards."""
    is_model = isinstance(target, PreTrainedModel)
    if not is_model and not hasattr(target, "load_lora_weights"):
        raise OptionError(f"{type(target).__name__} takes no LoRA. Leave it out.")
    names = [f"adapter{number}" for number in range(len(loras))]
    for name, (source, scale) in zip(names, loras, strict=True):
        with _one_message(source):
            if is_model:
                _add_to_model(target, source, name, scale)
            else:
                _add_to_pipeline(target, source, name)
    if is_model:
        target.set_adapter(names)
    else:
        target.set_adapters(names, [scale for _, scale in loras])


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


def _add_to_pipeline(pipeline: Any, source: str, name: str) -> None:
    pipeline.load_lora_weights(source, adapter_name=name)
    if not any(name in names for names in pipeline.get_list_adapters().values()):
        raise CheckpointError(f"{source}: the LoRA matches no module of {type(pipeline).__name__}. {_WRONG_BASE}")
