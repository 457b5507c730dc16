"""Groups of random tokens, for the benchmarks that train without a server."""

import numpy as np

from megarl.models import Architecture
from megarl.records import Group, Trajectory


def random_group(
    rng: np.random.Generator, model: Architecture, prompt: int, response: int, size: int
) -> Group:
    """Responses to one random prompt, with random routes."""

    def draw(count: int) -> tuple[np.ndarray, np.ndarray]:
        experts = np.broadcast_to(
            np.arange(model.num_experts), (count, len(model.moe_layers), model.num_experts)
        )
        return rng.integers(model.vocab_size, size=count), rng.permuted(experts, axis=2)[..., : model.top_k]

    shared, members, mask = draw(prompt), [], np.arange(prompt + response) >= prompt
    for _ in range(size):
        tokens, routes = map(np.concatenate, zip(shared, draw(response), strict=True))
        logprobs, versions = np.float32(-np.log(model.vocab_size)) * mask, np.zeros(len(mask), np.int32)
        arrays = (
            tokens.astype(np.int32),
            mask,
            logprobs,
            versions,
            routes[:-1].astype(np.uint8) if model.moe_layers else None,
        )
        members.append(Trajectory(*arrays, "", False, 0.0, advantage=rng.normal()))
    return Group(0, 0, "", members)
