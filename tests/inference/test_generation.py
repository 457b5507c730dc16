import base64

import numpy as np
import pytest

from megarl.errors import MegarlError
from megarl.inference.generation import Generation, RouteFormat, SamplingParams

FORMAT = RouteFormat(layers=3, moe_layers=(1, 2), experts=512, top_k=2)
SAMPLING = SamplingParams(max_new_tokens=10, temperature=0.7, stop_ids=frozenset([1]), routes=FORMAT)


def encode(rows):
    """The first layer is dense, and so all zeros."""
    return base64.b64encode(np.array([[[0, 0], row, row] for row in rows], "<i4").tobytes()).decode()


def reply(tokens, version, rows, finish="abort"):
    meta = {
        "output_token_logprobs": [[-0.5, token, None] for token in tokens],
        "weight_versions": [{"version": str(version), "start": 0, "end": len(tokens)}],
        "routed_experts": encode(rows),
        "finish_reason": {"type": finish},
    }
    return {"output_ids": tokens, "meta_info": meta}


def test_a_request_that_was_cut_off_goes_on_where_it_stopped():
    generation = Generation([7, 8], seed=3)
    generation.extend(reply([9] * 6, 4, [[255, 256]] * 7), SAMPLING)
    generation.extend(reply([], 5, []), SAMPLING)
    request = generation.request(SAMPLING)
    assert request["input_ids"] == [7, 8, *[9] * 6]
    assert (request["sampling_params"]["max_new_tokens"], request["routed_experts_start_len"]) == (4, 7)

    generation.extend(reply([6] * 4, 6, [[511, 0]] * 4), SAMPLING)
    assert generation.finished(SAMPLING)
    trajectory = generation.trajectory("", 0.0)
    assert trajectory.truncated
    assert trajectory.versions.tolist() == [0, 0, *[4] * 6, *[6] * 4]
    assert trajectory.routes.dtype == np.uint16
    assert trajectory.routes.tolist() == [[[255, 256]] * 2] * 7 + [[[511, 0]] * 2] * 4


def test_an_abort_just_after_a_stop_token_ends_the_response():
    generation = Generation([7], seed=0)
    generation.extend(reply([9, 1], 0, [[0, 1]] * 2), SAMPLING)
    assert generation.stopped


@pytest.mark.parametrize(
    ("version", "rows", "expected"),
    [
        (0, [], "--enable-return-routed-experts"),
        (0, [[0, 1]] * 2, "instead of 1 tokens"),
        (0, [[3, 3]], "same expert twice"),
        (0, [[0, 0]], "all zero, so its MoE runner does not record them.*moe_runner_backend"),
        (0, [[3, 512]], "outside 0 to 511"),
        ("default", [[0, 1]], "weights that megarl did not send"),
    ],
)
def test_a_reply_that_would_train_wrongly_is_refused(version, rows, expected):
    with pytest.raises(MegarlError, match=expected):
        Generation([7], seed=0).extend(reply([9], version, rows), SAMPLING)
