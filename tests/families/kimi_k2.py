import torch
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

from tests.families.deepseek_v3 import LATENT, MLPS
from tests.support.family import SigmoidRouted, Sync, edit_config


class Kimi(SigmoidRouted):
    """transformers has no such `model_type`, and runs it as DeepSeek-V3."""

    def hf_config(self, values):
        return super().hf_config(values | {"model_type": "deepseek_v3"})

    def save_config(self, config, folder):
        super().save_config(config, folder)
        edit_config(folder, lambda values: values | {"model_type": "kimi_k2"})

    def load(self, folder):
        config = DeepseekV3Config.from_dict(
            DeepseekV3Config.get_config_dict(folder)[0] | {"model_type": "deepseek_v3"}
        )
        return DeepseekV3ForCausalLM.from_pretrained(
            folder, config=config, dtype=torch.float32, experts_implementation="eager"
        )


FAMILY = Kimi(
    name="kimi_k2",
    reply="<think>hm</think><|tool_calls_section_begin|><|tool_call_begin|>functions.look_up:0"
    '<|tool_call_argument_begin|>{"word": "tide"}<|tool_call_end|><|tool_calls_section_end|>',
    tiny=MLPS | LATENT | {"n_group": 1, "topk_group": 1},
    routed=True,
    refused=(("scoring_func", "softmax"),),
    syncs=(Sync({"tp": 2, "ep": 2}, {"tp": 2}),),
)
