"""What only DeepSeek-V4 has: an indexer with a choice, its quantised forms, and an encoder of prompts."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import PreTrainedTokenizerFast
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from megarl.agents.gateway.tools import ToolParser
from megarl.cli.convert import convert
from megarl.config.data import DataConfig
from megarl.data.chat_template import EXAMPLE_TOOL
from megarl.data.files import Prompt
from megarl.data.tokenizer import Tokenizer
from megarl.models import read_architecture
from tests.end_to_end import oracle
from tests.support.family import edit_config
from tests.support.models import make_model
from tests.support.runs import read_samples, train, write_job
from tests.weights.files import tensors_in

USER, ASSISTANT = "<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"


@pytest.mark.slow
@pytest.mark.engines
@pytest.mark.timeout(1800)
def test_a_step_over_2048_tokens_in_which_the_indexer_has_a_choice(tmp_path):
    folder, adam = (
        make_model("deepseek_v4", tmp_path / "model", num_hidden_layers=2),
        {"lr": 0.05, "eps": 1.0},
    )
    rollout = {"prompts_per_step": 1, "group_size": 2}
    job = write_job(tmp_path, folder, run={"steps": 1}, rollout=rollout, optimizer=adam, parallel={"cp": 2})
    digits = torch.randint(10, (2400,), generator=torch.Generator().manual_seed(0)).tolist()
    (tmp_path / "train.jsonl").write_text(json.dumps({"prompt": "".join(map(str, digits)), "label": "1"}))
    [line] = train(job)
    assert line["train/logprob_gap_max"] < 1e-4
    samples = read_samples(tmp_path / "run")
    expected, _ = oracle.train(folder, samples, temperature=1.0, entropy_coef=0.0, clip_grad=1.0, **adam)
    moved, error = (oracle.difference(expected, oracle.load(each)) for each in (folder, tmp_path / "run/hf"))
    print(f"gap {line['train/logprob_gap_max']:.1e}, update {error / moved:.1e}")
    assert error < 1e-4 * moved


def test_fp4_and_fp8_come_back_as_transformers_dequantises_them(tmp_path):
    source, expected = make_model("deepseek_v4", tmp_path / "source"), {}
    stored = load_file(source / "model.safetensors")
    stored["mtp.0.ffn.experts.0.w1.weight"] = torch.zeros(64, 64)
    for name, weight in list(stored.items()):
        if ".experts." in name:
            codes, grid = torch.randint(-128, 128, (64, 32), dtype=torch.int8), (64, 2)
        elif name.endswith(("wq_b.weight", "wo_a.weight", "shared_experts.w2.weight")):
            codes, grid = (weight * 100).to(torch.float8_e4m3fn), [size // 8 for size in weight.shape]
        else:
            continue
        scale = torch.randint(-9, -3, grid).float().exp2().to(torch.float8_e8m0fnu)
        stored[name], stored[name.removesuffix("weight") + "scale"] = codes, scale
        expected[name] = Fp8Dequantize(None)._dequantize_one(codes, scale, torch.bfloat16)
    save_file(stored, source / "model.safetensors")
    published = {
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [8, 8]},
        "expert_dtype": "fp4",
    }
    edit_config(source, lambda values: values | published | {"dtype": "bfloat16"})
    convert(str(source), tmp_path / "megatron", 0.01)
    convert(str(tmp_path / "megatron"), tmp_path / "back", 0.01)
    back = tensors_in(tmp_path / "back")
    assert all(back[name].dtype == torch.bfloat16 and back[name].equal(x) for name, x in expected.items())
    assert not published.keys() & json.loads((tmp_path / "back/config.json").read_text()).keys()


@pytest.mark.parametrize("family", ["deepseek_v4", "deepseek_v32"])
def test_deepseeks_encoder_makes_the_prompts_if_the_tokenizer_has_its_markers(tmp_path, family):
    folder, data, prompt = make_model(family, tmp_path), DataConfig(train="unused"), Prompt(0, "1=", {})
    assert Tokenizer(folder, 200, data).templated(prompt) == "1="
    marked = PreTrainedTokenizerFast.from_pretrained(folder)
    marked.add_tokens([USER, ASSISTANT])
    marked.save_pretrained(folder)
    tokenizer = Tokenizer(folder, 200, data)
    assert tokenizer.templated(prompt).endswith(f"{USER}1={ASSISTANT}<think>")
    messages = [{"role": "user", "content": "1="}, {"role": "assistant", "content": "hm</think>2"}]
    assert f"{ASSISTANT}<think>hm</think>2<\uff5cend" in tokenizer.template.render(messages, answered=True)

    parser = ToolParser(None, tokenizer, "cpu", read_architecture(folder).replies)
    reply = parser.message(tokenizer.template.example_call(), [EXAMPLE_TOOL])
    assert [json.loads(call["function"]["arguments"]) for call in reply["tool_calls"]] == [{"word": "tide"}]
    result = {"role": "tool", "content": "high", "tool_call_id": reply["tool_calls"][0]["id"]}
    assert "high" in tokenizer.template.render([messages[0], reply, result], [EXAMPLE_TOOL])
