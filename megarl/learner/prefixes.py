"""When the learner shares prefixes. Preflight and the plan ask too, so this imports no Megatron.

Causal layers give a token the same values in every sequence that has the same tokens and routes up to it. So
the packer merges a micro-batch's sequences into a prefix tree, and the layers run on one row for each of its
nodes (token_layout.py). In the backward pass a row gets the sum of its copies' gradients, so the result is
that of the unshared micro-batch.
"""

from megarl.config.schema import Config
from megarl.models import Architecture


def shares_prefixes(config: Config, architecture: Architecture) -> bool:
    """Whether this job shares prefixes: unless told otherwise, it does wherever it can."""
    chosen = config.learner.share_prefixes
    return not sharing_needs(config, architecture) if chosen is None else chosen


def sharing_needs(config: Config, architecture: Architecture) -> list[str]:
    """What sharing needs, and this job lacks."""
    megatron = config.megatron
    needs = [
        f"a model without {each.unshareable}" for each in architecture.distinct_blocks if each.unshareable
    ]
    if architecture.latent and megatron.get("apply_rope_fusion"):
        needs.append("megatron.apply_rope_fusion: false, as latent attention's fused RoPE takes no positions")
    if config.run.device == "cuda":
        needs += [
            f"megatron.{name}: false, as a GPU sums a prefix's gradients in no fixed order"
            for name in ("deterministic_mode", "batch_invariant_mode")
            if megatron.get(name)
        ]
    return needs
