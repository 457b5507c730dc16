"""A response while it is being generated, and its translation to and from SGLang's `/generate`."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pybase64

from megarl import per_token
from megarl.errors import MegarlError
from megarl.models import Architecture
from megarl.per_token import FULL_LOGPROB, KEPT, PerToken, Ragged
from megarl.records import Trajectory

_SET_FLAGS = "return_sampling_mask", "return_flat_raw_sampling_mask", "return_flat_raw_sampling_mask_b64"
_NO_ROUTES = (
    "a server's routed experts are all zero, so its MoE runner does not record them, like SGLang's default "
    "on Blackwell. Set rollout.servers.args.moe_runner_backend to flashinfer_trtllm_routed or triton, or "
    "set rollout.replay_routes: false"
)


@dataclass(frozen=True)
class RouteFormat:
    """The shape of a model's routes, the experts that each token was sent to, for routing replay (R3)."""

    layers: int
    moe_layers: tuple[int, ...]
    experts: int
    top_k: int

    @classmethod
    def of(cls, model: Architecture) -> "RouteFormat":
        return cls(model.num_layers, model.moe_layers, model.num_experts, model.top_k)

    def decode(self, encoded: str | None, rows: int) -> np.ndarray:
        """Decode and check the routes in a server's reply, which should cover `rows` tokens.

        SGLang sends base64 of int32 [rows, all layers, top-k]. The result is [rows, MoE layers, top-k], in
        the smallest type that holds an expert's number.
        """
        if not encoded:
            raise MegarlError(
                "a server returned no routed experts; rollout.replay_routes needs its flag "
                "--enable-return-routed-experts, and `return_routed_experts` must reach it with each request"
            )
        flat = np.frombuffer(pybase64.b64decode(encoded, validate=True), "<i4")
        if len(flat) != rows * self.layers * self.top_k:
            expected = f"{rows} tokens x {self.layers} layers x {self.top_k}"
            raise MegarlError(f"a server returned {len(flat)} routed experts instead of {expected}")
        routes = flat.reshape(rows, self.layers, self.top_k).take(self.moe_layers, axis=1)
        if routes.min() < 0 or routes.max() >= self.experts:
            raise MegarlError(f"a server returned a routed expert outside 0 to {self.experts - 1}")
        routes = routes.astype(np.min_scalar_type(self.experts - 1))
        choices = np.ascontiguousarray(routes.reshape(-1, self.top_k).T)  # long rows compare quickly
        if any((choices[:k] == choices[k]).any() for k in range(1, self.top_k)):
            raise MegarlError(
                "a server routed one token to the same expert twice" if routes.any() else _NO_ROUTES
            )
        return routes


@dataclass(frozen=True)
class SamplingParams:
    """How a response is sampled, and when it ends."""

    max_new_tokens: int
    temperature: float
    stop_ids: frozenset[int]
    routes: RouteFormat | None = None  # None: the server is not asked for routes
    top_p: float = 1.0
    top_k: int = -1
    keeps_sets: bool = False  # ask for the ids that each token was sampled from, and its logprob among those
    stop: tuple[str, ...] = ()  # servers see no text, so `Policy.generate` looks for these


@dataclass
class Generation:
    """One response, finished or not, with what training needs of each sampled token.

    An unfinished one is a partial rollout: `request` asks for the rest, and `extend` adds the reply.
    Checkpoints store it by the names of its fields.
    """

    prompt: list[int]
    seed: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)  # the policy version that sampled each token
    routes: list[np.ndarray] = field(default_factory=list)  # [rows, MoE layers, top-k] from each reply
    stopped: bool = False  # it ended at a stop token or stop string, and not at the limit on length
    known_rows: int = 0  # leading rows that are not in `routes`, as an agent's earlier turns have them
    values: PerToken = field(default_factory=dict)  # of the sampled tokens

    def finished(self, sampling: SamplingParams) -> bool:
        return self.stopped or len(self.tokens) >= sampling.max_new_tokens

    def request(self, sampling: SamplingParams) -> dict[str, Any]:
        """The body of the `/generate` request that continues this generation."""
        body: dict[str, Any] = {
            "input_ids": self.prompt + self.tokens,
            "return_logprob": True,
            "sampling_params": {
                "max_new_tokens": sampling.max_new_tokens - len(self.tokens),
                "temperature": sampling.temperature,
                "top_p": sampling.top_p,  # these three override what a server may have been told to prefer
                "top_k": sampling.top_k,
                "min_p": 0.0,
                "stop_token_ids": sorted(sampling.stop_ids),
                "sampling_seed": self.seed,
            },
        }
        if sampling.keeps_sets:
            body |= dict.fromkeys(_SET_FLAGS, True)
        if sampling.routes:
            # Ask for new rows only. New weights may route the earlier tokens differently, but the routes
            # to replay are those that gave the recorded logprobs.
            body |= {"return_routed_experts": True, "routed_experts_start_len": self._rows}
        return body

    def extend(self, reply: dict[str, Any], sampling: SamplingParams) -> None:
        """Check and append the reply to `request`, which may have been aborted at any point."""
        tokens, meta = reply["output_ids"], reply["meta_info"]
        if not tokens:
            return
        logprobs = [logprob for logprob, *_ in meta["output_token_logprobs"]]
        _check_logprobs(logprobs, len(tokens))
        values: PerToken = {}
        if sampling.keeps_sets:
            values = {KEPT: _kept_sets(meta, tokens), FULL_LOGPROB: np.array(logprobs, np.float32)}
            logprobs = _flat(meta, "output_token_sampling_logprobs_flat").tolist()
            _check_logprobs(logprobs, len(tokens))
        versions = _versions(meta["weight_versions"], len(tokens))
        if sampling.routes:
            # The last token has no row, since it has not been an input yet.
            rows = len(self.prompt) + len(self.tokens) + len(tokens) - 1 - self._rows
            self.routes.append(sampling.routes.decode(meta.get("routed_experts"), rows))
        self.values = per_token.concatenate([(len(self.tokens), self.values), (len(tokens), values)])
        self.tokens += tokens
        self.logprobs += logprobs
        self.versions += versions
        # A request that is aborted just as it samples a stop token is reported as aborted.
        self.stopped = meta["finish_reason"]["type"] == "stop" or tokens[-1] in sampling.stop_ids

    def correct_versions(self, start: int, sent_at: int, *, late: bool) -> None:
        """Mend the versions of a stretch that was asked for at version `sent_at`, and may span syncs.

        A `late` server has one more token under way when it pauses, and labels it with the version after.
        The first token counts as `sent_at` in any case, since its prompt's cache may be that old.
        """
        labels = self.versions[start:]
        self.versions[start:] = [sent_at, *(labels[:-1] if late else labels[1:])]

    def stop_after(self, count: int) -> None:
        """Keep the first `count` sampled tokens and end there, as when a stop string is found in the text."""
        del self.tokens[count:], self.logprobs[count:], self.versions[count:]
        self.values = per_token.select(self.values, slice(count))
        if self.routes:
            self.routes = [np.concatenate(self.routes)[: len(self.prompt) + count - 1 - self.known_rows]]
        self.stopped = True

    @property
    def _rows(self) -> int:
        """How many leading tokens, of prompt and response, already have their routes."""
        return self.known_rows + sum(map(len, self.routes))

    def trajectory(self, text: str, reward: float) -> Trajectory:
        """The prompt and response as one training sequence, with loss on the response alone."""
        masked = [0] * len(self.prompt)
        return Trajectory(
            tokens=np.array(self.prompt + self.tokens, np.int32),
            loss_mask=np.array(masked + [1] * len(self.tokens), np.bool_),
            logprobs=np.array(masked + self.logprobs, np.float32),
            versions=np.array(masked + self.versions, np.int32),
            routes=np.concatenate(self.routes) if self.routes else None,
            text=text,
            truncated=not self.stopped,
            reward=reward,
            values=per_token.concatenate([(len(self.prompt), {}), (len(self.tokens), self.values)]),
        )


def _check_logprobs(logprobs: list[Any], tokens: int) -> None:
    if len(logprobs) != tokens or None in logprobs or not np.isfinite(logprobs).all():
        raise MegarlError("a server did not return a finite logprob for each token")


def _kept_sets(meta: dict[str, Any], tokens: list[int]) -> Ragged:
    """The ids that top-k and top-p left for each token of a reply."""
    sets = Ragged(*(_flat(meta, f"output_token_sampling_mask_{name}") for name in ("flat", "row_lengths")))
    fits = len(sets.sizes) == len(tokens) and sets.sizes.sum() == len(sets.items)
    if not fits or (sets.items == np.repeat(tokens, sets.sizes)).sum() != len(tokens):
        raise MegarlError("a server did not return, for each token, the set that it was sampled from")
    return sets


def _flat(meta: dict[str, Any], name: str) -> np.ndarray:
    """One of the arrays that `_SET_FLAGS` ask for. It is empty if the reply lacks it."""
    return np.frombuffer(
        pybase64.b64decode(meta.get(f"{name}_b64", "")), meta.get(f"{name}_b64_dtype", "int32")
    )


def _versions(spans: list[dict[str, Any]], tokens: int) -> list[int]:
    """Each token's policy version, from the spans in a reply."""
    versions = []
    for span in spans:
        if not (version := str(span["version"])).isdigit():
            raise MegarlError(f"a server generated with weights that megarl did not send ({version!r})")
        versions += [int(version)] * (span["end"] - span["start"])
    if len(versions) != tokens:
        raise MegarlError(f"a server gave the weights' version for {len(versions)} of {tokens} tokens")
    return versions
