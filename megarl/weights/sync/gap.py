"""The last check on a sync: learner and servers must agree on the tokens of the current version."""

from megarl.config.sync import SyncConfig
from megarl.errors import MegarlError
from megarl.records import Metrics


def check_gap(sync: SyncConfig, metrics: Metrics) -> None:
    gap, limit = metrics.get("train/fresh_gap_mean"), sync.max_logprob_gap
    if gap is None or limit is None or gap <= limit:  # a gap of NaN is beyond any limit
        return
    raise MegarlError(
        f"with the same weights, the learner's and the servers' logprobs differ by {gap:.3g} on average, "
        f"and sync.max_logprob_gap is {limit:g}. The likely causes:\n"
        "  - a flag in rollout.servers.args changes what the servers compute or how they sample "
        "(a quantised KV cache, a config override, logprobs before temperature)\n"
        "  - Megatron and SGLang read a setting in the model's config.json differently, such as RoPE\n"
        "  - they choose different experts, because rollout.replay_routes is off\n"
        "  - the servers derive something from the weights that an update leaves stale "
        "(compare with sync.transport: disk)\n"
        "  - the weights have diverged, or overflow in model.dtype"
    )
