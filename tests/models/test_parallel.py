import pytest
from hypothesis import given
from hypothesis import strategies as st

from megarl.config.learner import ParallelConfig
from megarl.learner.checks import layout_problems
from megarl.models.parallel import batch_layout, fewest_ranks, stage_ranges
from tests.learner.cases import make_config

CUDA = {"run": {"device": "cuda"}}
ENGINE = {"backend": "transformer_engine"}


@given(st.fixed_dictionaries(dict.fromkeys(["tp", "pp", "cp", "ep", "etp"], st.integers(1, 3))))
def test_exactly_the_multiples_of_the_fewest_ranks_fit(parallel):
    config = make_config("", parallel=parallel, learner={"max_tokens_per_microbatch": 3600})
    fewest = fewest_ranks(config.parallel)
    assert [n for n in range(1, 2 * fewest + 1) if not layout_problems(config, None, n)] == [
        fewest,
        2 * fewest,
    ]


@pytest.mark.parametrize(
    ("family", "sections", "problem"),
    [
        (
            "minimax_m2",
            {"parallel": {"tp": 4}},
            "parallel.tp is 4, which does not divide the model's number of key-value",
        ),
        ("llama", {"parallel": {"ep": 2}}, "parallel.ep is 2, but the model has no experts"),
        ("mixtral", {"parallel": {"ep": 3}}, "number of experts, 8"),
        ("mixtral", {"parallel": {"etp": 3}}, "expert width, 40"),
        ("llama", {"parallel": {"pp": 5}}, "only 4 layers"),
        ("llama", {"parallel": {"vpp": 2}}, "parallel.vpp must be null"),
        (
            "llama",
            {"parallel": {"pp": 2, "layers_per_stage": [2, 3]}},
            "2 numbers that add up to the model's 4",
        ),
        ("llama", {"parallel": {"cp": 3}}, "learner.max_tokens_per_microbatch must be a multiple of 6"),
        ("llama", {"learner": {"kernels": "triton"}}, "learner.kernels: triton needs run.device: cuda"),
        ("llama", {"learner": ENGINE}, "learner.backend: transformer_engine needs run.device: cuda"),
        ("llama", CUDA | {"learner": ENGINE}, "model.dtype: float32 on cuda needs learner.backend: torch"),
        ("llama", {"learner": {"overlap_param_gather": True}}, "needs learner.overlap_grad_reduce"),
        (
            "deepseek_v3",
            {"learner": {"share_prefixes": True}, "megatron": {"apply_rope_fusion": True}},
            "learner.share_prefixes needs megatron.apply_rope_fusion: false",
        ),
        ("llama", CUDA | {"optimizer": {"offload": True}}, "optimizer.offload needs"),
        (
            "mixtral",
            {"learner": {"dispatcher": "deepep"}, "parallel": {"ep": 2}},
            "deepep needs learner.backend",
        ),
        ("llama", {"algorithm": {"aux_loss_coef": 0.1}}, "the model has no router"),
        ("llama", {"algorithm": {"overlong": {"tokens": 49}}}, "above rollout.max_new_tokens"),
        ("llama", {"learner": {"freeze": ["lm_head.*"]}}, "'lm_head.*' matches none"),
        ("llama", {"learner": {"freeze": ["*"]}}, "nothing to train"),
        ("llama", {"learner": {"freeze": ["*q_proj*"]}}, "but not model.layers.0.self_attn.k_proj.weight"),
        (
            "qwen2",
            {"learner": {"freeze": ["*.self_attn.*.weight"]}},
            "must also match model.layers.0.self_attn.k_proj.bias",
        ),
        ("llama", {"megatron": {"tp_com_overlap": True}}, "did you mean megatron.tp_comm_overlap?"),
        ("llama", {"megatron": {"hidden_size": 8}}, "megatron.hidden_size cannot be set: it is derived"),
        ("mixtral", {"megatron": {"moe_router_fusion": True}}, "switch routing replay off"),
        ("mixtral", {"megatron": {"moe_aux_loss_coeff": 0.1}}, "would change the loss"),
        ("llama", {"megatron": {"tp_comm_overlap": "false"}}, "must be bool, not 'false'"),
    ],
)
def test_each_problem_names_its_keys(read, family, sections, problem):
    config = make_config("", **sections)
    [found] = layout_problems(config, read(family), fewest_ranks(config.parallel))
    assert problem in found


def test_all_problems_come_at_once(read):
    config = make_config("", parallel={"tp": 4, "pp": 5}, learner={"freeze": ["nothing"]})
    assert len(layout_problems(config, read("llama"), 5)) == 3


def test_earlier_stages_take_the_layers_that_are_left_over():
    assert list(map(len, stage_ranges(ParallelConfig(pp=4), 61))) == [16, 15, 15, 15]


def test_a_rank_gets_the_routes_of_all_its_virtual_stages(read):
    parallel = make_config("", parallel={"pp": 2, "vpp": 2, "cp": 2}).parallel
    layout = batch_layout(parallel, read("deepseek_v3"), 12, max_tokens=4096, updates=1)
    assert layout.stage_layers == ((1,), (0, 2))  # layer 0 is dense
    assert (layout.data_ranks, layout.sequence_multiple, layout.microbatch_multiple) == (3, 4, 4)
