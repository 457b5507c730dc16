"""Causal attention over a micro-batch's prefix tree. Each query is computed once, and memory is linear.

    packed.py    the `torch` back end's module, which chooses between the two ways below
    tiles.py     plain torch, a tile of queries at a time: any device and dtype, and sinks
    varlen.py    a GPU's variable-length kernel, on pieces of sequences with their ancestors' keys
    engine.py    Transformer Engine's module, which runs its kernels on those pieces

Both modules take a sliding window and learned sinks from Megatron's config: `window_size`,
`window_attn_skip_freq` and `softmax_type`. A window counts positions, not rows.

A new kind of mixer plugs in in one of three ways:

1. It is softmax attention, with whatever norms and gates around it. Its spec names `LayerParts.core` as the
   core attention, and it shares prefixes with no code of its own. RoPE follows the tree through `rotary.py`.
2. It needs whole sequences, as a convolution or a recurrence does. It takes the `TokenTree` from
   `packed_seq_params.tree`, and runs that part on the tree's paths: `token_tree.py` shows how. Its
   projections and all other blocks are still shared. It must not read Megatron's `cu_seqlens`, to which a
   tree is one sequence.
3. It can do neither. Its `Block` sets `unshareable`, and a model that has it is trained without sharing.
"""

from megarl.learner.attention.engine import EngineAttention
from megarl.learner.attention.packed import PackedAttention

__all__ = ["EngineAttention", "PackedAttention"]
