"""What can be offloaded: a module, a dict of modules, a pipeline, or a stage of torch.distributed.pipelining."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from headrace.errors import CheckpointError, HeadraceError, OptionError


def modules_of(target: Any) -> dict[str, nn.Module]:
    """The target's modules by name. A single module's name is empty."""
    parts = {name: part.submod if is_stage(part) else part for name, part in parts_of(target).items()}
    return {name: part for name, part in parts.items() if isinstance(part, nn.Module)}


def parts_of(target: Any) -> dict[str, Any]:
    if isinstance(target, nn.Module) or is_stage(target):
        return {"": target}
    parts = target if isinstance(target, Mapping) else getattr(target, "components", {})
    return {str(name): part for name, part in parts.items()}


def is_stage(target: Any) -> bool:
    return hasattr(target, "stage_index") and isinstance(getattr(target, "submod", None), nn.Module)


def refuse_renumbered(stage: Any, unused: Sequence[str]) -> None:
    """A later stage whose layers were put in a new list would get the first stage's weights."""
    for name, layers in stage.submod.named_modules() if stage.stage_index else ():
        first = dict(layers.named_children()).get("0") if isinstance(layers, nn.Sequential | nn.ModuleList) else None
        if first is not None and next(first.parameters(), None) is not None:
            numbers = (key.removeprefix(f"{name}.").partition(".")[0] for key in unused if key.startswith(name))
            if any(number.isdigit() and int(number) >= len(layers) for number in numbers):
                raise CheckpointError(
                    f"Stage {stage.stage_index} numbers the layers of {name or 'its module'} from 0, and the "
                    "checkpoint has more, so which are its own is not known. Keep the model's numbers, with "
                    "nn.Identity() for the other stages' layers, or pass a dict of only this stage's tensors."
                )


def roots_of(target: Any) -> dict[str, nn.Module]:
    """The modules to offload, each once."""
    roots = {
        name: module for module, name in {module: name for name, module in reversed(modules_of(target).items())}.items()
    }
    if not roots:
        raise OptionError(
            f"A {type(target).__name__} cannot be offloaded. Give a module, a pipeline or a dict of modules."
        )
    for root in roots.values():
        _refuse_other_offloaders(root)
    return dict(reversed(roots.items()))


def _refuse_other_offloaders(root: nn.Module) -> None:
    for module in root.modules():
        if hasattr(module, "_hf_hook"):
            raise HeadraceError(
                "This model has accelerate's hooks, from device_map= or enable_*_cpu_offload(). Load it without them, "
                "or call pipe.remove_all_hooks() or accelerate.hooks.remove_hook_from_module(model, recurse=True)."
            )
        if any("group_offloading" in name for name in getattr(getattr(module, "_diffusers_hook", None), "hooks", ())):
            raise HeadraceError(
                "This model has diffusers' group offloading. Load it again without enable_group_offload()."
            )
