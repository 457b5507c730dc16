"""What cannot be asked of LoRA. Preflight runs this, so it imports no Megatron."""

from collections.abc import Iterator

from megarl.config.schema import Config
from megarl.models import Architecture
from megarl.models.lora import adaptable_names, is_target


def lora_problems(config: Config, architecture: Architecture) -> Iterator[str]:
    lora = config.lora
    if not lora.rank:
        if lora.alpha or lora.targets:
            yield "lora.alpha and lora.targets need a lora.rank above 0"
        return
    names = list(adaptable_names(architecture))
    for pattern in lora.targets or ():
        if not any(is_target(name, pattern) for name in names):
            ends = sorted({name.removesuffix(".weight").rpartition(".")[2] for name in names})
            problem = f"lora.targets: {pattern!r:.80} matches no matrix that takes an adapter"
            yield f"{problem}; those end in {', '.join(ends)}"
    if config.learner.freeze:
        yield "lora freezes the whole model, so learner.freeze has no effect; choose with lora.targets"
    for name in ("moe_shared_expert_overlap", "tp_comm_overlap", "fp8", "fp4"):
        if config.megatron.get(name):
            yield f"lora cannot be combined with megatron.{name}, which changes a layer's input"
