"""gpt-oss's sinks. The attention in `tiles.py` applies them."""

from sglang.srt.models.gpt_oss import GptOssAttention

from megarl.cpu.sglang.precision import keep_in_model_dtype


def stand_in() -> None:
    keep_in_model_dtype(GptOssAttention, "sinks")
