"""`draft="mtp"`: the multi-token prediction head that some checkpoints carry, and that a plain model leaves unloaded.

From the model's last hidden state at one position and the token at the next, the head predicts the token after that.
Given its own output in place of the model's, it goes on. Only its first layer is used.
"""

import copy
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor, nn
from transformers import DynamicCache, modeling_layers

from headrace.errors import OptionError
from headrace.formats.messages import some
from headrace.integrations.transformers.drafting.contexts import Context, forked
from headrace.integrations.transformers.drafting.guessing import Pick
from headrace.integrations.transformers.drafting.mirror import between_passes, mirror
from headrace.integrations.transformers.drafting.speculation import Draft, Guesser, Guesses
from headrace.runtime.attach import engine_of

MOST_UNREAD = 512
"""The head reads only so many of the model's latest hidden states, which bounds its memory and its first pass."""
_SHARED = ("embed_tokens", "shared_head", "rotary_emb")


class PredictionHead(Draft):
    def __init__(self, model: Any, tensors: Mapping[str, Tensor]) -> None:
        """`tensors` are all those of the model's checkpoint."""
        self._head = _load(model, tensors)
        for name in _SHARED:  # They are the model's, and may be replaced there.
            setattr(self._head, name, None)
        super().__init__(self._head)

    def begin(self, model: Any) -> Guesser:
        head = mirror(self._head.to(model.device, model.dtype), {})
        head.tie_with_main_model(mirror(model, {}))
        return _Guesser(head, model)


class _Guesser(Guesser):
    def __init__(self, head: Any, model: Any) -> None:
        self._head, self._model, self._cache = head, model, DynamicCache(config=head.config)
        self._states: Tensor | None = None
        """The model's, from position `_start` on, which the head has not read yet."""
        self._start = 0

    @contextmanager
    def watching(self, start: int) -> Iterator[None]:
        thread = threading.get_ident()

        def keep(module: nn.Module, arguments: Any, output: Any) -> None:
            if threading.get_ident() != thread:
                return
            states = output[0]
            if self._states is not None and 0 < start - self._start <= self._states.shape[1]:
                states = torch.cat([self._states[:, : start - self._start], states], 1)
            self._states = states[:, -MOST_UNREAD:].clone()
            self._start = start + output[0].shape[1] - self._states.shape[1]

        with self._model.get_decoder().register_forward_hook(keep):
            yield

    def guesses(self, tokens: list[int], context: Context, pick: Pick) -> Guesses:
        states, self._states, count = self._states, None, len(tokens) - 1 - self._start
        if states is None or not 0 < count <= states.shape[1] or (engine := engine_of(self._model)) is None:
            return
        with between_passes(engine):
            state = self._run(states[:, :count], tokens, self._cache)
            with forked(self._cache) as cache:
                while True:
                    yield (guess := pick(tokens, self._head._project_to_logits(state)[0, 0]))
                    tokens.append(guess.token)
                    state = self._run(state, tokens, cache)

    def _run(self, states: Tensor, tokens: list[int], cache: Any) -> Tensor:
        """Each state goes with the token after it, and the last with the last."""
        count, device = states.shape[1], states.device
        positions = torch.arange(len(tokens) - count, len(tokens), device=device)[None]
        input_ids = torch.tensor([tokens[-count:]], device=device)
        return self._head.forward_layer(0, states, positions, cache, input_ids=input_ids)[:, -1:]  # type: ignore[no-any-return]


def _load(model: Any, tensors: Mapping[str, Tensor]) -> Any:
    """As `MtpModel.from_pretrained` does, but lazily."""
    cls = modeling_layers.MtpModel
    if not hasattr(cls, "forward_layer"):
        _refuse(f"transformers {transformers.__version__} cannot run a head by itself, as 5.27 can")
    from transformers.core_model_loading import convert_and_load_state_dict_in_model
    from transformers.modeling_utils import LoadStateDictConfig

    described = mirror(model, {})
    described.config = _config_with_head(model)
    if hasattr(model.get_decoder(), "hyper_connection_mixer"):
        _refuse(f"the head of {type(model).__name__} takes hyper-connections, which headrace does not pass on")
    pattern = cls.get_mtp_weights_regex(described) if model._keys_to_ignore_on_load_unexpected else None
    state = {name: value for name, value in tensors.items() if pattern and pattern.search(name)}
    if not state:
        _refuse("this checkpoint has no prediction head")
    with transformers.utils.ContextManagers(cls.get_init_context(model.dtype, False, False, None)):
        head = cls(described, 1)
    settings = LoadStateDictConfig(weight_mapping=head.get_weight_conversions(described), dtype=model.dtype)
    convert_and_load_state_dict_in_model(model=head, state_dict=state, load_config=settings)
    own = {name: value for name, value in head.state_dict().items() if not name.startswith(_SHARED)}
    if missing := [name for name, value in own.items() if value.is_meta]:
        _refuse(f"this checkpoint has no whole prediction head. It lacks {some(missing)}")
    return head.eval()


def _config_with_head(model: Any) -> Any:
    """The configs of the Qwen3.5 family do not describe their head, which is one layer of full attention."""
    config = copy.deepcopy(model.config)
    text = config.get_text_config(decoder=True)
    if getattr(text, "num_mtp_layers", None) is None and text.model_type.startswith(("qwen3_5", "qwen3_next")):
        text.num_mtp_layers, text.mtp_layer_types = 1, ["full_attention"]
    if not getattr(text, "num_mtp_layers", None):
        _refuse(f"{type(model).__name__} has no prediction head that transformers knows")
    return config


def _refuse(reason: str) -> NoReturn:
    raise OptionError(f'draft="mtp" cannot be used: {reason}. Try draft="self" or draft="lookup".')
