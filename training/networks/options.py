"""The networks' constructor arguments: flat as we keep them, and nested as NVIDIA's classes take them."""

from typing import Any

# For each of our options that NVIDIA's classes nest: the dict that holds it there, and its name in that dict.
_NESTED = {
    "mapping_layers": ("mapping_kwargs", "num_layers"),
    "mapping_rate": ("mapping_kwargs", "lr_multiplier"),
    "embed_width": ("mapping_kwargs", "embed_features"),
    "mapping_width": ("mapping_kwargs", "layer_features"),
    "group_size": ("epilogue_kwargs", "mbstd_group_size"),
}
_SYNTHESIS_OPTIONS = ("channel_base", "channel_max", "num_fp16_res", "conv_clamp", "architecture", "init_res")
_DEFAULTS: dict[str, Any] = {"mapping_layers": 8, "mapping_rate": 0.01}


def flat_options(options: dict[str, Any]) -> dict[str, Any]:
    """Flattens options of either form. Those that only unusual networks need are left out at their defaults."""
    ours = {place: name for name, place in _NESTED.items()}
    groups = ("mapping_kwargs", "epilogue_kwargs", "synthesis_kwargs")
    flat = _DEFAULTS | {name: value for name, value in options.items() if name not in groups}
    for group in groups:
        flat |= {ours.get((group, name), name): value for name, value in options.get(group, {}).items()}
    flat["init_res"] = list(flat.get("init_res") or (4, 4))
    omitted: dict[str, Any] = {"init_res": [4, 4], "embed_width": None, "mapping_width": None, "cmap_dim": None}
    if _is_generator(flat):
        omitted["architecture"] = "skip"
    return {name: value for name, value in flat.items() if name not in omitted or value != omitted[name]}


def nested_options(flat: dict[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, value in flat.items():
        if name in _NESTED:
            group, theirs = _NESTED[name]
            nested.setdefault(group, {})[theirs] = value
        elif name in _SYNTHESIS_OPTIONS and _is_generator(flat):
            nested.setdefault("synthesis_kwargs", {})[name] = value
        else:
            nested[name] = value
    return nested


def _is_generator(flat: dict[str, Any]) -> bool:
    return "z_dim" in flat
