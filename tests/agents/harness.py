"""The real gateway and sampler in the test's own process, before a real server or a scripted one."""

import asyncio
import base64
import contextlib
import itertools
import shutil
import string

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from megarl.agents.sandbox.budget import CreateBudget
from megarl.config.schema import Config
from megarl.data.files import Prompt
from megarl.inference.balancer import ServerAffinity
from megarl.inference.client import InferenceClient
from megarl.models import read_architecture
from megarl.records import Endpoint
from megarl.rollout.worker import start_sampler
from megarl.sampling.rollouts import Attempt

# Like Qwen3's, it leaves the reasoning (here, up to a full stop) out of earlier replies when asked to.
TEMPLATE = (
    "<bos>{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('system comes first') }}{% endif %}"
    "<{{ m.role }}>{{ m.content.split('.')[-1] if brief and m.role == 'assistant' else m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<eos>\n{% endfor %}<assistant>"
)
_SPECIAL = ["<pad>", "<eos>", "<bos>", "<system>", "<user>", "<assistant>", "<tool>"]
_MERGES = list(itertools.product("abcdef", repeat=2))
_WORDS = ["<tool_call>", "</tool_call>"]
# Ġ is a space, Ċ a new line, and Ã© the two bytes of é.
TOKENS = [
    *_SPECIAL,
    *string.ascii_lowercase,
    *string.digits,
    *'{}":,.</>_ĠĊÃ©',
    *map("".join, _MERGES),
    *_WORDS,
]


def make_chat_model(weights, folder):
    """The same model, with a tokenizer in which most texts can be split in several ways."""
    shutil.copytree(weights, folder, dirs_exist_ok=True)
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(TOKENS)}, _MERGES))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)])
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(_SPECIAL)
    core.add_tokens(_WORDS)
    options = {"pad_token": "<pad>", "eos_token": "<eos>", "chat_template": TEMPLATE}
    PreTrainedTokenizerFast(tokenizer_object=core, **options).save_pretrained(folder)
    return folder


def ids(*parts):
    """A part that is no token is spelt out, a character at a time."""
    tokens = [t for part in parts for t in ([part] if part in TOKENS else part)]
    return [TOKENS.index({" ": "Ġ", "\n": "Ċ"}.get(token, token)) for token in tokens]


def user(content):
    return {"role": "user", "content": content}


async def say(client, messages, stream=False, **options):
    """The reply's text, which is also added to the messages."""
    reply = await client.chat.completions.create(model="any", messages=messages, stream=stream, **options)
    if stream:
        text = "".join([chunk.choices[0].delta.content or "" async for chunk in reply])
    else:
        text = reply.choices[0].message.content
    messages.append({"role": "assistant", "content": text})
    return text


async def dispatch(client, model, row):
    return await row["agent"](client)


class RecordingClient(InferenceClient):
    def __init__(self, config):
        super().__init__(config)
        self.sampled = []  # the input and output ids of each request

    async def _stretch(self, generation, *rest):
        known, before = generation.prompt + generation.tokens, len(generation.tokens)
        await self._sample(generation, *rest)
        self.sampled.append((known, generation.tokens[before:]))

    _sample = InferenceClient._stretch


class ScriptedClient(RecordingClient):
    """Each turn samples the next of `replies`. A row of routes holds its request's number and its place."""

    def __init__(self, config, replies):
        super().__init__(config)
        self._replies, self._numbers = itertools.cycle(replies), itertools.count()
        self._chosen = {}

    async def _sample(self, generation, sampling, session, grant):
        if generation.seed not in self._chosen:
            self._chosen[generation.seed] = next(self._replies)
        if callable(reply := self._chosen[generation.seed]):
            reply = await reply()
        tokens, body = reply[len(generation.tokens) : sampling.max_new_tokens], generation.request(sampling)
        number = next(self._numbers) % 4
        rows = range(body.get("routed_experts_start_len", 0), len(body["input_ids"]) + len(tokens) - 1)
        routes = np.array([[[number, 4 + row % 4]] * 2 for row in rows], "<i4")
        meta = {
            "output_token_logprobs": [[-token / 100] for token in tokens],
            "routed_experts": base64.b64encode(routes.tobytes()).decode(),
            "finish_reason": {"type": "length"},
            "weight_versions": [{"version": "0", "start": 0, "end": len(tokens)}],
            "cached_tokens": 0,
        }
        generation.extend({"output_ids": tokens, "meta_info": meta}, sampling)


class Stage:
    def __init__(self, sampler, client):
        self.sampler, self.client = sampler, client

    async def respond(self, agent=None, seed=0, **row):
        """One episode of `agent(client)`, whose failed assertions are the test's."""
        failures = []

        async def watched(client):
            try:
                return await agent(client)
            except AssertionError as failure:
                failures.append(failure)

        row |= {"agent": watched} if agent else {}
        [generation] = self.sampler.begin(prompt := Prompt(0, "hi", row, row.get("label")), [seed])
        attempt = Attempt(prompt, generation, self.sampler.training, ServerAffinity(), training=True)
        response = await self.sampler.rollout(attempt)
        if failures:
            raise failures[0]
        return response

    async def play(self, agent, seed=0):
        """The sequences of an episode that must end well."""
        scored, sequences = await self.respond(agent, seed)
        assert scored.score.status == "ok", scored.score.detail
        return sequences


@contextlib.asynccontextmanager
async def staged(model, *, servers=None, replies=(), agent_config=None, **sections):
    """Without `servers`, they are scripted. `sections` are merged into the config."""
    defaults = {
        "run": {"dir": str(model.with_name(f"{model.name}-run")), "device": "cpu"},
        "model": {"path": str(model)},
        "data": {"train": "unused"},
        "reward": {"function": None},
        "agent": {"function": "tests.agents.harness:dispatch", "tool_parser": "hermes"}
        | (agent_config or {}),
        "rollout": {"max_new_tokens": 100, "temperature": 0.7},
    }
    config = Config.model_validate(
        {k: defaults.get(k, {}) | sections.get(k, {}) for k in defaults | sections}
    )
    client = RecordingClient(config.rollout) if servers else ScriptedClient(config.rollout, replies)
    client.balancer.set_servers(servers or [Endpoint("scripted", "", "", "")])
    client.balancer.resume(0)
    reserve = CreateBudget(config.agent.sandbox).reserve
    sampler = await start_sampler(config, read_architecture(model), model, client, reserve)
    try:
        yield Stage(sampler, client)
    finally:
        await sampler.close()
        await client.close()
    assert not config.agent.enabled or len(sampler.rollout.store) == 0


def played(model, agent, **options):
    """One episode's sequences, and the ids of its requests."""

    async def scenario():
        async with staged(model, **options) as stage:
            return await stage.play(agent), stage.client.sampled

    return asyncio.run(scenario())


def trained(sequences):
    """Each token that carries loss, after its context."""
    return sorted(s.tokens[: at + 1].tolist() for s in sequences for at in np.flatnonzero(s.loss_mask))


def sampled(requests):
    return sorted(given + new[: n + 1] for given, new in requests for n in range(len(new)))
