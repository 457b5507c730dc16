"""SFT's rollout, which samples nothing: the row's own assistant turns are the response.

Each turn is trained in the context that it would have had if it were being generated: the template applied to
the messages before it. Mostly that continues the turn before, and a conversation is one sequence. A template
such as Qwen3's rewrites earlier turns, by dropping their reasoning. The conversation then forks, as an
agent's does, and the learner computes what the forks share once:

    Q1 [<think>..</think> A1 <eos>]
    Q1  A1 <eos>  Q2 [<think>..</think> A2 <eos>]          what is in brackets is trained
"""

import asyncio
import json
from itertools import takewhile

import numpy as np

from megarl.data.files import Prompt
from megarl.data.messages import Message, UnusableMessage
from megarl.data.tokenizer import Tokenizer, TooLong
from megarl.errors import MegarlError
from megarl.inference.client import Rejected
from megarl.records import Trajectory
from megarl.rewards.scores import Score
from megarl.sampling.limits import longest_sequence
from megarl.sampling.responses import Response, ScoredResponse
from megarl.sampling.rollouts import Attempt, Rollout

type Marked = tuple[list[int], list[bool]]  # a sequence's tokens, and which of them are trained


class Demonstration(Rollout):
    def encode(self, prompt: Prompt, limit: int) -> list[int]:
        return self.policy.encode(prompt, self._longest)

    async def __call__(self, attempt: Attempt) -> Response:
        tokenizer, version = self.policy.tokenizer, max(self.policy.client.balancer.version, 0)
        try:
            marked = await asyncio.to_thread(demonstrate, tokenizer, attempt.prompt, self._longest)
        except MegarlError as error:
            raise Rejected(str(error)) from None
        sequences = []
        for branch, (ids, trained) in enumerate(marked):
            tokens, mask = np.array(ids, np.int32), np.array(trained)
            unsampled = np.zeros(len(ids), np.float32), np.full(len(ids), version, np.int32), None
            text = tokenizer.decode(tokens[mask].tolist())
            sequences.append(Trajectory(tokens, mask, *unsampled, text, False, 0.0, branch=branch))
        count = sum(int(each.loss_mask.sum()) for each in sequences)
        return Response(ScoredResponse(sequences[-1].text, count, False, None, Score(0.0)), sequences)

    @property
    def _longest(self) -> int:
        return longest_sequence(self.policy.config, self.policy.architecture, training=True)[0]


def demonstrate(tokenizer: Tokenizer, prompt: Prompt, longest: int) -> list[Marked]:
    """A row's sequences. Raises `TooLong` past `longest` tokens, and `MegarlError` if it has no answer."""
    answer = _answer(prompt)
    if tokenizer.far_exceeds(str(answer.get("content")), longest):
        raise TooLong(f"{prompt.name} has an answer of over {longest} tokens")
    try:
        turns = _turns(tokenizer, prompt, answer)
    except UnusableMessage as error:
        raise MegarlError(f"{prompt.name}: {error}") from error
    sequences: list[Marked] = []
    for context, reply in turns:
        continues = bool(sequences) and context[: len(sequences[-1][0])] == sequences[-1][0]
        trained = sequences.pop()[1] if continues else []
        sequences.append(
            (context + reply, trained + [False] * (len(context) - len(trained)) + [True] * len(reply))
        )
    for ids, _ in sequences:
        if len(ids) > longest:
            raise TooLong(
                f"{prompt.name} has {len(ids)} tokens with its answer, and a sequence may have {longest}"
            )
        if max(ids) >= tokenizer.vocab_size:
            raise MegarlError(f"{prompt.name} has token {max(ids)}, which is not in the model's vocabulary")
    return sequences


def _answer(prompt: Prompt) -> Message:
    if prompt.answer:
        return prompt.answer
    if prompt.label in (None, ""):
        raise MegarlError(f"{prompt.name} neither ends with the assistant's message, nor has a label")
    text = prompt.label if isinstance(prompt.label, str) else json.dumps(prompt.label, ensure_ascii=False)
    return {"role": "assistant", "content": text}


def _turns(tokenizer: Tokenizer, prompt: Prompt, answer: Message) -> list[tuple[list[int], list[int]]]:
    """For each of the assistant's turns, the ids of its context and of its reply."""
    if not tokenizer.applies_template:
        return [(tokenizer.encode(prompt), _ended(tokenizer, tokenizer.ids(str(answer["content"]))))]
    messages, turns = tokenizer.messages(prompt, answer), []
    for number, message in enumerate(messages):
        if number and message["role"] == "assistant":
            before = tokenizer.template.render(messages[:number], prompt.tools)
            after = tokenizer.template.render(messages[: number + 1], prompt.tools, answered=True)
            context, whole = tokenizer.ids(before), tokenizer.ids(after)
            common = sum(takewhile(bool, map(int.__eq__, context, whole)))
            if common < len(context) and after.startswith(before):  # a token spans the reply's start
                turns.append((context, _ended(tokenizer, tokenizer.ids(after[len(before) :]))))
            else:  # the opening of a turn may differ from that of a finished one, as by a `<think>`
                turns.append((whole[:common], _ended(tokenizer, whole[common:])))
    return turns


def _ended(tokenizer: Tokenizer, reply: list[int]) -> list[int]:
    """The reply up to its end-of-turn token. A template may write a new line after that, or no such token."""
    ends = [place for place, token in enumerate(reply) if token in tokenizer.stop_ids]
    if ends:
        return reply[: ends[-1] + 1]
    if not tokenizer.stop_ids:
        raise UnusableMessage("the tokenizer has no end-of-sequence token to end the answer with")
    end = tokenizer.pretrained.eos_token_id
    return [*reply, min(tokenizer.stop_ids) if end is None else end]
