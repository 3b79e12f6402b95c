"""The fields of `LossArgs` as the Triton kernels take them. An option that is None is left out of the build."""

from typing import Any

from .by_class import shifts_every_class
from .rows import LossArgs


def label_lanes(args: LossArgs) -> int:
    """The length of the vector that holds a row's labels: a power of two."""
    return max(1 << (args.target.shape[1] - 1).bit_length(), 2)


def softmax_arguments(args: LossArgs) -> dict[str, Any]:
    """The options of a linear head's softmax."""
    return {
        "bias": args.bias,
        "class_weight": args.class_weight,
        "smoothing": args.smoothing or None,
        "softcap": args.softcap or None,
        "z_loss": args.z_loss or None,
        "WEIGHTED_MEAN": args.weighted_mean,
    }


def margin_arguments(args: LossArgs) -> dict[str, Any]:
    """What turns any class's cosine into its logit."""
    names = "class_margin", "fixed_class_margin", "group", "seed", "noise_std", "scale", "fixed_scale"
    groups = 1 if args.class_margin is None else args.class_margin.shape[0]
    return {name: getattr(args, name) for name in names} | {"groups": groups, "CENTERS": args.sub_centers}


def target_arguments(args: LossArgs) -> dict[str, Any]:
    """What gives a labelled class a margin of its own."""
    return {name: getattr(args, name) for name in ("target_margin", "fixed_target_margin", "blend", "fixed_blend")}


def class_kind(args: LossArgs) -> str:
    """The kind of margin that an unlabelled class gets, which may be "none"."""
    return args.kind if shifts_every_class(args) else "none"
