"""Divide an optimizer's saved state between the centres and the backbone, however it was grouped."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

Group = dict[str, Any]


def split_groups(
    state_dict: Mapping[str, Any], center_shapes: Sequence[Sequence[int]], backbone_groups: Sequence[Group]
) -> list[Group]:
    """Regroup the saved ``param_groups`` as one for the centres and one for each of ``backbone_groups``.

    The other parameters must be in the backbone's order. The centres may be anywhere among them.

    Args:
        state_dict: Of ``CenterSGD``, ``CenterAdamW`` or one of torch's optimizers.
        center_shapes: Those that the centres' moments may have: of all ranks, and of this one.
        backbone_groups: Of the backbone's optimizer.
    """
    saved = [(key, group) for group in state_dict["param_groups"] for key in group["params"]]
    shapes = [_shape(state_dict["state"].get(key, {})) for key, _ in saved]
    expected = [list(parameter.shape) for group in backbone_groups for parameter in group["params"]]
    if len(saved) != len(expected) + 1:
        raise ValueError(
            f"The state has {len(saved)} parameters; this optimizer has the centres and {len(expected)} more."
        )
    owners = [group for _, group in saved]
    key, own = saved.pop(_find_centers(shapes, owners, [list(x) for x in center_shapes], expected))
    groups = [_with_params(own, [key])]
    for group in backbone_groups:
        members, saved = saved[: len(group["params"])], saved[len(group["params"]) :]
        source = members[0][1] if members else group
        if any(owner is not source for _, owner in members):
            raise ValueError(
                "The state has the backbone's parameters in other groups than its optimizer has."
            )
        groups.append(_with_params(source, [key for key, _ in members]))
    return groups


def _find_centers(
    shapes: list[list[int] | None], owners: list[Group], own: list[list[int]], expected: list[list[int]]
) -> int:
    """Go by the moments' ``shapes``, and among equals take a parameter that has a group to itself."""
    if owners[0]["params"] == [len(expected)] and shapes[0] in (None, *own):  # as ours number them
        return 0

    def fits(index: int) -> bool:
        others = zip(shapes[:index] + shapes[index + 1 :], expected, strict=True)
        return shapes[index] in (None, *own) and all(shape in (None, wanted) for shape, wanted in others)

    fitting = [index for index in range(len(shapes)) if fits(index)]
    if alone := [index for index in fitting if len(owners[index]["params"]) == 1]:
        return alone[0]
    if not fitting:
        raise ValueError(f"The state does not fit centres of {own[0]} and this backbone's parameters.")
    if len({id(owners[index]) for index in fitting}) > 1 or (len(fitting) > 1 and shapes[fitting[0]]):
        raise ValueError(
            "Several of the state's parameters could be the centres. Save them in a group alone."
        )
    return fitting[-1]


def _shape(state: Mapping[str, Any]) -> list[int] | None:
    """That of the parameter, if it has one of SGD's or Adam's moments."""
    moment = state.get("momentum_buffer", state.get("exp_avg"))
    return list(moment.shape) if isinstance(moment, Tensor) else None


def _with_params(group: Group, keys: list[Any]) -> Group:
    return {name: value for name, value in group.items() if name != "param_names"} | {"params": keys}
