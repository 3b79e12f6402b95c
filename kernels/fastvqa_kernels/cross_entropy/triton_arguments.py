"""The fields of `LossArgs` as keywords of the Triton kernels. An option that is None is left out of the build."""

from typing import Any

from .rows import LossArgs, shifts_every_class


def label_lanes(args: LossArgs) -> int:
    """Return the length of the vector that holds a row's labels: a power of two, and at least 2."""
    labels = args.target.shape[1]
    return max(1 << (labels - 1).bit_length(), 2)


def softmax_arguments(args: LossArgs) -> dict[str, Any]:
    """Return the options of a linear head's softmax, with None for a number that is 0."""
    return {
        "bias": args.bias,
        "class_weight": args.class_weight,
        "smoothing": args.smoothing or None,
        "softcap": args.softcap or None,
        "z_loss": args.z_loss or None,
        "WEIGHTED_MEAN": args.weighted_mean,
    }


def margin_arguments(args: LossArgs) -> dict[str, Any]:
    """Return the options that turn any class's cosine into its logit."""
    return {
        "class_margin": args.class_margin,
        "fixed_class_margin": args.fixed_class_margin,
        "group": args.group,
        "groups": 1 if args.class_margin is None else args.class_margin.shape[0],
        "seed": args.seed,
        "noise_std": args.noise_std,
        "scale": args.scale,
        "fixed_scale": args.fixed_scale,
        "CENTERS": args.sub_centers,
    }


def target_arguments(args: LossArgs) -> dict[str, Any]:
    """Return the options that give a labelled class a margin of its own."""
    return {
        "target_margin": args.target_margin,
        "fixed_target_margin": args.fixed_target_margin,
        "blend": args.blend,
        "fixed_blend": args.fixed_blend,
    }


def class_kind(args: LossArgs) -> str:
    """Return the kind of margin that an unlabelled class gets: "arc", "cos" or "none"."""
    return args.kind if shifts_every_class(args) else "none"
