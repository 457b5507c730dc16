"""`rollout.servers.args` is checked as SGLang's own parser would check it."""

import pytest

from megarl.errors import ConfigError
from megarl.inference.sglang_flags import server_settings
from megarl.job.preflight import check_job
from tests.support.models import make_model
from tests.support.runs import write_job


@pytest.fixture
def problems(tmp_path, moe_model):
    def problems(args, *overrides, model=moe_model):
        try:
            check_job(
                str(write_job(tmp_path, model, rollout={"servers": {"args": args}})), overrides, inputs=False
            )
        except ConfigError as error:
            return [problem.removeprefix("rollout.servers.args.") for problem in error.problems]
        return []

    return problems


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({"mem_fraction_statik": 0.8}, "is not a flag of SGLang; did you mean mem_fraction_static?"),
        ({"Max-Total-Tokens": 99}, "did you mean max_total_tokens?"),
        ({"max_running": 8}, "did you mean max_running_requests?"),  # the start of two flags
        ({"disable_cuda_graph": True}, "was removed in SGLang 1.0; use --disable-decode-cuda-graph"),
        ({"schedule_policy": "fastest"}, "must be one of "),
        ({"page_size": 1.5}, "must be a whole number, not 1.5"),
        ({"mem_fraction_static": "most"}, "must be a number"),
        ({"mem_fraction_static": 80}, "at most 1"),
        ({"disable_radix_cache": "false"}, "must be true or false"),
        ({"page_size": True}, "needs a value"),
        ({"page_size": [1, 2]}, "cannot take 2 values"),
        ({"tp": 2}, "set rollout.servers.tp instead"),
        ({"enable_return_routed": False}, "set rollout.replay_routes instead"),
        ({"pp_size": 2}, "must be 1"),
        ({"custom_weight_loader": ["mine.load"]}, "must also list megarl.weights.sync.receiver.loader"),
        ({"attn_dp_size": 3}, "must divide rollout.servers.tp (1)"),
        ({"attn_dp_size": 0}, "must divide rollout.servers.tp (1)"),
        ({"enable_eplb": True}, "moves experts between ranks"),
        ({"moe_runner_backend": "flashinfer_trtllm"}, "records no routes"),
    ],
)
def test_a_bad_flag_is_named(problems, args, expected):
    [problem] = problems(args)
    assert problem.startswith(next(iter(args)))
    assert expected in problem


def test_an_alias_or_an_abbreviation_does_not_hide_a_flag(problems):
    assert problems({"--enable-hicache": True})[0].startswith(
        "enable_hierarchical_cache brings a prefix back"
    )
    assert problems({"enable_epl": True})[0].startswith("enable_eplb moves experts")


def test_a_flag_that_harms_only_replay_passes_without_it(problems, tmp_path):
    assert problems({"enable_hicache": True}, "rollout.replay_routes=false") == []
    assert problems({"enable_hicache": True}, model=make_model("llama", tmp_path / "dense")) == []


def test_every_way_to_write_a_flag_that_sglang_takes_passes(problems):
    args = {
        "--mem-fraction": "0.8",
        "max_total_tokens": "1.5k",
        "cuda_graph_bs_decode": [1, 2],
        "json_model_override_args": {"eos_token_id": []},
        "no_enable_tf32_matmul": True,
        "disable_cuda_graph": False,  # false and null never reach SGLang
        "attn_dp_size": None,
    }
    assert problems(args) == []
    assert server_settings(args) == {
        "mem_fraction_static": 0.8,
        "max_total_tokens": 1500,
        "cuda_graph_bs_decode": [1, 2],
        "json_model_override_args": {"eos_token_id": []},
        "no_enable_tf32_matmul": True,
    }


def test_dp_attention_divides_the_heads_among_fewer_ranks(problems):
    assert "must divide the model's 8 attention heads" in problems({}, "rollout.servers.tp=16")[0]
    assert problems({"attn_dp_size": 2}, "rollout.servers.tp=16", "run.device=cuda") == []
