"""Which tokens SFT trains on, and where stop strings end a response."""

import pytest

from megarl.config.data import DataConfig
from megarl.data.files import Prompt
from megarl.data.tokenizer import Tokenizer, TooLong
from megarl.errors import MegarlError
from megarl.examples.models import save_model
from megarl.sampling.demonstrations import demonstrate
from megarl.sampling.stop_strings import tokens_until

# As Qwen3's does, it drops the reasoning of all turns but the last, which here is what precedes a last T.
QWEN3_LIKE = (
    "{% for m in messages %}{{ m.role[0] }}{{ m.content if loop.last else m.content.split('T')[-1] }}<eos>="
    "{% endfor %}{% if add_generation_prompt %}a{% endif %}"
)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("model"), "uaT=0123456789", ["123"], QWEN3_LIKE)
    return Tokenizer(folder, 17, DataConfig(train="unused"))


def shown(tokenizer, *contents, label=None, longest=100):
    """The row's sequences, with each trained token in brackets."""
    roles = ["user", "assistant"] * 3
    messages = [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]
    answer = messages.pop() if len(messages) % 2 == 0 else None
    prompt = Prompt(id="0", content=messages, label=label, row={}, answer=answer)
    names = tokenizer.pretrained.convert_ids_to_tokens
    return [
        "".join(f"[{x}]" if trained else x for x, trained in zip(names(ids), mask, strict=True)).replace(
            "][", ""
        )
        for ids, mask in demonstrate(tokenizer, prompt, longest)
    ]


def test_each_turn_and_its_end_are_trained_and_nothing_else(tokenizer):
    assert shown(tokenizer, "4", "5", "6", "7") == ["u4<eos>=a[5<eos>]=u6<eos>=a[7<eos>]"]
    assert shown(tokenizer, "4", label=56) == ["u4<eos>=a[56<eos>]"]


def test_a_turn_that_the_template_rewrites_is_trained_as_it_would_be_generated(tokenizer):
    assert shown(tokenizer, "4", "T0T5", "6", "T9T7") == [
        "u4<eos>=a[T0T5<eos>]",
        "u4<eos>=a5<eos>=u6<eos>=a[T9T7<eos>]",
    ]


def test_a_row_without_an_answer_or_without_room_is_refused(tokenizer):
    with pytest.raises(MegarlError, match="nor has a label"):
        shown(tokenizer, "4")
    with pytest.raises(TooLong, match="has 9 tokens"):
        shown(tokenizer, "4", "567", longest=8)


@pytest.mark.parametrize(("stop", "count"), [("2", 3), ("51", 3), ("36", 4), ("45", 2), ("9", 0)])
@pytest.mark.parametrize("searched", [0, 1])
def test_a_response_ends_with_the_whole_token_that_completes_a_stop_string(tokenizer, stop, count, searched):
    assert tokens_until([stop], tokenizer.ids("451236"), searched, tokenizer) == count
