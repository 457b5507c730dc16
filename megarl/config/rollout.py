"""The config sections that describe generation and filtering."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from megarl.config.section import Section

# The environment variables that hold the keys of the servers in `urls`.
API_KEY_VARIABLE, ADMIN_KEY_VARIABLE = "MEGARL_SERVER_API_KEY", "MEGARL_SERVER_ADMIN_KEY"

# SGLang returns the set that it sampled from only with a finite top-k, of at most this.
LARGEST_TOP_K = 4096
_TOP_K_FOR_TOP_P = 1024

type Url = Annotated[str, Field(pattern=r"^https?://[\w.-]+(:\d{1,5})?(/\S*)?$")]


def _off_or_positive(top_k: int) -> int:
    if top_k != -1 and top_k < 1:
        raise ValueError("should be -1, or at least 1")
    return top_k


TopK = Annotated[int, AfterValidator(_off_or_positive)]
TopP = Annotated[float, Field(gt=0, le=1)]


class FilterConfig(Section):
    """`filter`: dynamic sampling, which drops and replaces groups, and the retirement of easy prompts."""

    equal_rewards: bool = False
    """Drop and replace each group whose rewards are all equal: dynamic sampling."""
    function: str | None = None
    """Your own filter, by import path: it takes a `Group`, and returns a reason to drop it or `None`."""
    retire_above: float | None = None
    """When an epoch ends, retire the prompts whose latest mean reward is above this."""
    retire_share: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The largest share of the remaining prompts that retires at once."""
    max_drops_in_a_row: PositiveInt = 10_000
    """End the run when this many groups in a row have been dropped, for any reason."""


class ServersConfig(Section):
    """`rollout.servers`: the SGLang servers that generate."""

    count: PositiveInt = 1
    """The number of SGLang servers that megarl starts."""
    tp: PositiveInt = 1
    """Tensor-parallel ranks in each server."""
    ep: PositiveInt = 1
    """Expert parallelism among those ranks."""
    nodes: PositiveInt = 1
    """Nodes that each server's ranks are divided among."""
    quantization: Literal["fp8"] | None = None
    """`fp8` serves the linear layers in blocks of 128 x 128, which the learner quantises at each sync."""
    urls: list[Url] = []
    """Servers that were started elsewhere, to use in place of megarl's own."""
    args: dict[str, Any] = {}
    """Further SGLang flags, as `{mem_fraction_static: 0.8}`."""
    start_timeout: PositiveFloat = 1800.0
    """Seconds that a server may take to start."""
    hang_timeout: PositiveFloat = 300.0
    """A server that answers nothing for this many seconds is restarted."""
    max_restarts: NonNegativeInt = 3
    """End the run when one server fails again after this many restarts with no step between them."""

    @property
    def total(self) -> int:
        """The number of servers, whether megarl starts them or they were started elsewhere."""
        return len(self.urls) or self.count

    def gpus_on_a_node(self, device: str) -> int:
        """The GPUs that one server takes on each of its nodes."""
        return self.tp // self.nodes if device == "cuda" else 0


class RolloutConfig(Section):
    """`rollout`: the size of a batch, how it is sampled, and how stale it may be."""

    prompts_per_step: PositiveInt = 32
    """Groups in each step's batch."""
    group_size: PositiveInt = 8
    """Responses sampled for each prompt."""
    max_new_tokens: PositiveInt = 1024
    """The longest response."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature, which the learner's logprobs and entropy use too."""
    top_p: TopP = 1.0
    """Sample from the likeliest tokens that hold this much probability. Alone, it implies a top-k of 1024."""
    top_k: TopK = -1
    """Sample from at most so many tokens, up to 4096; -1 is all. The learner replays the kept set."""
    stop: list[Annotated[str, Field(min_length=1)]] = []
    """Strings that end a response, with the token that completes them."""
    function: str | None = None
    """Your own rollout, by import path: `async def run(episode, row)`."""
    episode_timeout: PositiveFloat = 3600.0
    """Seconds that one call of `function` may take, not counting its waits for a server."""
    max_staleness: NonNegativeInt = 1
    """The most policy versions by which a trained token may lag the learner. 0 is synchronous training."""
    fresh_every: PositiveInt | None = 50
    """One step in this many trains only on tokens of staleness 0, which `sync.max_logprob_gap` checks."""
    replay_routes: bool = True
    """Routing replay (R3): the learner uses the experts that the server chose. A dense model ignores it."""
    workers: PositiveInt = 1
    """Processes that send requests, score responses and pack batches."""
    request_timeout: PositiveFloat = 3600.0
    """Seconds after which a request is given up and sent again."""
    retries: NonNegativeInt = 5
    """End the run when one request fails again after this many retries."""
    buffer: str | None = None
    """Your own `Buffer` class, by import path."""
    servers: ServersConfig = ServersConfig()

    @property
    def kept_tokens(self) -> int:
        """The top-k that training samples with, or -1 if it samples from the whole vocabulary."""
        return _TOP_K_FOR_TOP_P if self.top_k == -1 and self.top_p < 1 else self.top_k
