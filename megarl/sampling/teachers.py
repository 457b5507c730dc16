"""Having a teacher score the tokens that the policy sampled, for on-policy distillation."""

from dataclasses import replace

import numpy as np

from megarl.config.schema import Config
from megarl.data.files import Prompt
from megarl.inference.balancer import ServerAffinity, Session
from megarl.inference.client import InferenceClient
from megarl.per_token import TEACHER_LOGPROB
from megarl.processes.tasks import gather_or_cancel
from megarl.records import Trajectory


class Teachers:
    """A worker's clients of all teachers, by name. A run without distillation has none."""

    def __init__(self, config: Config) -> None:
        self._config = config.teacher
        self.clients = {name: InferenceClient(config.rollout) for name in config.teacher.pools}

    async def score(
        self, prompt: Prompt, sequences: list[Trajectory], priority: tuple[int, ...]
    ) -> list[Trajectory]:
        """The sequences with the logprobs of their row's teacher, if it has one."""
        if (name := self._config.pool_for(prompt.row.get("data_source"))) is None:
            return sequences
        client, session = self.clients[name], Session(ServerAffinity(priority))

        async def scored(sequence: Trajectory) -> Trajectory:
            first = int(sequence.loss_mask.argmax())
            logprobs = np.full(len(sequence.tokens), np.nan, np.float32)
            logprobs[first:] = await client.score(sequence.tokens.tolist(), first, session)
            logprobs[~sequence.loss_mask] = np.nan
            return replace(sequence, values=sequence.values | {TEACHER_LOGPROB: logprobs})

        return await gather_or_cancel(map(scored, sequences))

    def resume(self) -> None:
        for client in self.clients.values():
            client.balancer.resume(0)  # a teacher has one version

    async def finish(self) -> None:
        """Wait for the requests under way, and send no more until `resume`."""
        await gather_or_cancel(client.finish() for client in self.clients.values())

    async def close(self) -> None:
        await gather_or_cancel(client.close() for client in self.clients.values())
