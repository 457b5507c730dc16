"""Multi-head latent attention (MLA), as in DeepSeek-V3."""

from sglang.srt.layers.rotary_embedding import factory
from sglang.srt.models.deepseek_common import attention_backend_handler as mla


def stand_in() -> None:
    # Attend over the cached latents themselves, in prefill too: the cache holds no expanded keys.
    mla.AttentionBackendRegistry.register("torch_native", lambda *_: mla.AttnForwardMethod.MLA)
    # SGLang's CPU version knows only YaRN. The general one takes the same arguments, less the device.
    factory.get_rope_cpu = lambda *args: factory.get_rope(*args[:-1])
