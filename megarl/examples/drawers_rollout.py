"""The drawers task as a `rollout.function`: one call of a tool, and then the answer."""

import re
from typing import Any


async def run(episode: Any, row: dict[str, Any]) -> float:
    """The reward is 0.25 for opening the right drawer, and 0.75 for the right answer."""
    call = await episode.generate(stop=["</tool_call>"])
    if not (opened := re.search(r'"drawer": "(\w)"', call.text)):
        return 0.0
    result = f"<eos><tool>{row['drawers'][opened[1]]}<eos><assistant>"
    episode.append(episode.tokenizer.encode(result, add_special_tokens=False))  # context, and not trained
    answer = await episode.generate()
    return 0.25 * (opened[1] == row["prompt"]) + 0.75 * (answer.text == row["label"])
