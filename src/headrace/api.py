"""The public functions."""

import os
import re
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from headrace.backends import resolve_device
from headrace.errors import OptionError
from headrace.formats.checkpoint import Checkpoint
from headrace.insight import page, perfetto
from headrace.insight.forecast import Forecast, forecast, parse_speeds
from headrace.integrations import dry_run, key_mapping, pretrained, self_managed, targets
from headrace.integrations.transformers import ranks
from headrace.runtime.attach import attach, engine_of
from headrace.runtime.handle import Handle
from headrace.runtime.model import loading
from headrace.runtime.options import NAMES, Options
from headrace.runtime.preview import Preview
from headrace.runtime.trace import WRITERS
from headrace.tensors.lazy import is_packed

WRITERS.update({".html": page.render, ".json": perfetto.render})


def from_pretrained(source: str | os.PathLike[str], *, draft: Any = None, **kwargs: Any) -> Any:
    """Load a model from the hub, a folder or a file, without ever holding more than the budget.

    Returns the ordinary model that its config names. Takes the options of `offload`, `model_class`, and the
    arguments of the library's own loader, such as `revision` and `token`. `draft` makes `generate` use speculative
    decoding, inside the same budget: "lookup", "self", "mtp", or a small language model by name, folder or loaded.
    Under torchrun, `tp_plan="auto"` splits a transformers model, and each rank has the budget for its own shard.
    """
    if _splits(kwargs):
        if draft is not None:
            raise OptionError("draft= cannot be used on several ranks: each would draft at its own pace.")
        kwargs["device"] = ranks.join(kwargs.get("device"))
    options = _take_options(kwargs)
    with torch.inference_mode(False):
        if draft is None:
            loaded = pretrained.load(source, options, kwargs)
            result = attach(targets.roots_of(loaded.model), loaded.options, loaded.match.values)
        else:
            from headrace.integrations.transformers.drafting import loading as drafts

            with drafts.find(draft, source, options, kwargs) as found:
                result = drafts.attach_with(found, loaded := pretrained.load(source, options, kwargs))
    if options.fused:
        _speed_up_packed(targets.roots_of(loaded.model))
    result.missing_keys, result.unexpected_keys = loaded.match.missing, loaded.match.unexpected
    return loaded.model


def _speed_up_packed(roots: Mapping[str, nn.Module]) -> None:
    """Fused products change a model's last bits anyway, so the rest of it may take quicker ways too."""
    for root in roots.values() if "transformers" in sys.modules else ():
        if any(map(is_packed, root.parameters())):
            from headrace.integrations.transformers import speedups

            speedups.install(root, engine_of(root))


def plan(source: str | os.PathLike[str], *, disk_speed: Any = None, bus_speed: Any = None, **kwargs: Any) -> Forecast:
    """What `from_pretrained` would put where, and the least time that a pass would take. It prints as a table.

    Only configs and headers are read, also from the hub. Budgets are taken at their word, so they may be another
    machine's, and a `vram` plans for a GPU also where there is none. Speeds are measured, unless given as "3.5GB/s".
    """
    draft = kwargs.pop("draft", None)
    if _splits(kwargs):
        raise OptionError("plan() is for one process. Load the model on its ranks, and print each handle's plan.")
    speeds = parse_speeds(disk=disk_speed, bus=bus_speed)
    device = kwargs.get("device") or "auto"
    wants_gpu = bool(re.fullmatch(r"cuda(:\d+)?", str(device))) or (
        device == "auto" and kwargs.get("vram") not in (None, "auto")
    )
    if absent_gpu := wants_gpu and resolve_device("auto").type != "cuda":
        if kwargs.get("offload_device") is not None or kwargs.get("reader") == "gds":
            raise OptionError("offload_device= and reader='gds' can be planned only on the machine that has the GPUs.")
        kwargs["device"] = "cpu"
    options = _take_options(kwargs)
    if absent_gpu and not (options.vram.nbytes or options.vram.word == "min"):
        raise OptionError("There is no GPU here to ask for its memory. Give vram= as a size, such as '8GB'.")
    with torch.inference_mode(False), ExitStack() as stack:
        if draft is not None:
            from headrace.integrations.transformers.drafting import loading as drafts

            found = stack.enter_context(drafts.find(draft, source, options, kwargs, is_dry=True))
        loaded, download_folder = stack.enter_context(dry_run.load(source, options, kwargs))
        roots, options, values = targets.roots_of(loaded.model), loaded.options, loaded.match.values
        if draft is not None:
            pair = drafts.pair_up(found, loaded, absent_gpu)
            roots, options, values = pair.roots, pair.options, pair.values
            stack.enter_context(pair.explaining_budgets())
        shares = dry_run.expert_shares(roots)
        preview = partial(Preview, roots, values=values, expert_shares=shares, absent_gpu=absent_gpu)
        return forecast(preview, options, speeds, download_folder)


def _splits(kwargs: dict[str, Any]) -> bool:
    return any(kwargs.get(name) is not None for name in ranks.ARGUMENTS)


def _take_options(kwargs: dict[str, Any]) -> Options:
    if "torch_dtype" in kwargs:
        kwargs.setdefault("dtype", kwargs.pop("torch_dtype"))
    return Options.parse({name: kwargs.pop(name) for name in NAMES & kwargs.keys()})


def offload(target: Any, *, checkpoint: Any = None, prefix: str = "", strict: bool = True, **options: Any) -> Handle:
    """Make `target` run inside a memory budget, in place.

    `target` is a module, loaded or on `meta`, a pipeline, a dict of modules that share one budget, or a
    `PipelineStage`, for which the checkpoint may be the whole model's.
    `checkpoint` gives the weights lazily: a file, a shard index, a folder or a state dict, or a dict of those keyed
    like `target`. Without it, the module's own weights are used.
    """
    if options.pop("draft", None) is not None:
        raise OptionError("draft= is an option of from_pretrained. Here, pass assistant_model= to generate().")
    parsed = Options.parse(options)
    if self_managed.manages_itself(target):
        return self_managed.enable(target, options | ({} if checkpoint is None else {"checkpoint": checkpoint}))
    roots = targets.roots_of(target)
    if checkpoint is None and prefix:
        raise OptionError("prefix= selects tensors of a checkpoint, but no checkpoint= is given.")
    found, parts = loading.Match(), targets.parts_of(target)
    with torch.inference_mode(False), torch.no_grad():
        for name, weights in _by_component(checkpoint, roots).items():
            is_stage = targets.is_stage(parts[name])
            match = loading.match(roots[name], weights, prefix or "", strict, key_mapping.translate, is_part=is_stage)
            if is_stage:
                targets.refuse_renumbered(parts[name], match.unexpected)
            found.include(name, match)
    result = attach(roots, parsed, found.values)
    if parsed.fused:
        _speed_up_packed(roots)
    if checkpoint is not None:
        result.missing_keys, result.unexpected_keys = found.missing, found.unexpected
    return result


def _by_component(checkpoint: Any, roots: Mapping[str, nn.Module]) -> Mapping[str, Any]:
    if checkpoint is None:
        return {}
    if "" in roots:
        return {"": checkpoint}
    if not isinstance(checkpoint, Mapping) or checkpoint.keys() - roots.keys():
        raise OptionError(f"With several modules, checkpoint= is a dict whose keys are among: {', '.join(roots)}.")
    return {name: weights for name, weights in checkpoint.items() if weights is not None}


def handle(target: Any) -> Handle | None:
    """The handle of something offloaded, else None."""
    engines = (engine for module in targets.modules_of(target).values() if (engine := engine_of(module)))
    return self_managed.handle_of(target) or next((engine.handle for engine in engines), None)


def open_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """A read-only mapping of names to lazy tensors, with the file's `metadata`. Only headers are read."""
    return Checkpoint(path)
