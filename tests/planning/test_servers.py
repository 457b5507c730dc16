"""What the checks and the plan know of SGLang is what the installed SGLang does."""

import itertools
import multiprocessing
import types
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest

from megarl.inference.sglang_flags import TABLE
from megarl.job.preflight import check_job
from megarl.planning.kv_cache import cache_tokens, static_fraction
from megarl.planning.memory import server_weights
from tests.support.recipes import recipe_overrides
from tools import list_sglang_flags

GIB = 1 << 30
SETTINGS = [
    {},
    {"max_running_requests": 2048},
    {"attn_dp_size": 2},
    {"attn_dp_size": 2, "max_running_requests": 512, "moe_a2a_backend": "none"},
    {"chunked_prefill_size": 16384},
]
CASES = list(itertools.product(SETTINGS, (2, 32), (16, 40, 80, 180), (False, True)))


def sglangs_fraction(settings, tp, gib, latent):
    """SGLang's own hooks, in its order, on a plain record of its arguments and with a GPU's size given."""
    from sglang.srt.arg_groups import cuda_graph_hook, memory_hook
    from sglang.srt.model_executor.cuda_graph_config import Backend, CudaGraphConfig

    graphs = CudaGraphConfig()
    graphs.decode.backend, graphs.prefill.backend = Backend.FULL, Backend.BREAKABLE
    unset = "chunked_prefill_size max_running_requests max_total_tokens mem_fraction_static enable_symm_mem"
    unset += " moe_a2a_backend attention_backend disaggregation_mode"
    fields = dict.fromkeys(unset.split()) | {"attn_dp_size": 1, "pp_size": 1, "tp_size": tp} | settings
    args = types.SimpleNamespace(**fields, device="cuda", model_path="", cuda_graph_config=graphs)
    stand_ins = {
        "resolving_view": lambda args: args,
        "resolved_view": lambda args: args,
        "declare_resolution": lambda args, source, **values: vars(args).update(values),
        "get_device_memory_capacity": lambda device: gib * 1024,
        "use_mla_backend": lambda args: latent,
        "attn_dp_enabled_of": lambda args: args.attn_dp_size > 1,
        "post_capture_kv_sizing_planned": lambda args: False,  # unless an environment variable asks for it
        "record_post_capture_kv_sizing_plan": lambda args, planned: None,
        "model_config_of": lambda args: mock.MagicMock(is_multimodal=False),
    }
    with (
        mock.patch.multiple(memory_hook, **stand_ins),
        mock.patch.object(cuda_graph_hook, "generate_decode_cuda_graph_batch_sizes"),
        mock.patch(
            "sglang.srt.arg_groups.model_overrides.qwen3_vl.expand_multimodal_decode_graph_to_running_limit"
        ),
    ):
        memory_hook.handle_gpu_memory_settings(args)
        args.chunked_prefill_size //= args.attn_dp_size  # as handle_data_parallelism does between the two
        memory_hook.handle_mem_fraction_static(args)
    return args.mem_fraction_static


def ask_sglang():
    table = list_sglang_flags.table(list_sglang_flags.sglang_parser())
    return table, [sglangs_fraction(*case) for case in CASES]


@pytest.mark.engines
@pytest.mark.slow
def test_the_table_of_flags_and_the_share_of_memory_are_sglangs():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        table, fractions = process.submit(ask_sglang).result()
    assert TABLE.read_text() == table, "run tools/list_sglang_flags.py"
    for (settings, tp, gib, latent), expected in zip(CASES, fractions, strict=True):
        ours = static_fraction(settings, tp, gib * GIB, latent=latent)
        assert ours == pytest.approx(expected, abs=0.003), (settings, tp, gib, latent)


@pytest.mark.parametrize(
    ("name", "overrides", "token_bytes"),
    [
        ("qwen3-30b-a3b", "tp=2", 48 * 2 * 2 * 128 * 2),  # layers, key and value, heads, their size, bfloat16
        ("qwen3-30b-a3b", "tp=8", 48 * 2 * 1 * 128 * 2),  # a rank keeps a whole head
        ("qwen3-30b-a3b", "tp=8 args.attn_dp_size=4", 48 * 2 * 2 * 128 * 2),
        ("qwen3-30b-a3b", "tp=2 args.kv_cache_dtype=fp8_e4m3", 48 * 2 * 2 * 128),
        ("deepseek-v3", "args.attn_dp_size=1", 61 * (512 + 64) * 2),  # the latent is never divided
    ],
)
def test_a_gib_more_holds_the_tokens_that_the_models_shape_implies(tmp_path, name, overrides, token_bytes):
    words = [f"rollout.servers.{word}" for word in (*overrides.split(), "args.mem_fraction_static=1")]
    job = check_job(name, recipe_overrides(name, tmp_path, None) + words, inputs=False)
    small, large = (
        cache_tokens(job.config.rollout.servers, job.architecture, job.config.model.dtype, gib * GIB)
        for gib in (80, 81)
    )
    assert large - small == pytest.approx(GIB / token_bytes, abs=1)


def test_dp_attention_copies_the_attention_weights(tmp_path):
    def weights(groups):
        flags = [
            f"rollout.servers.args.{flag}" for flag in (f"attn_dp_size={groups}", "enable_dp_lm_head=false")
        ]
        flags.append("rollout.servers.quantization=null")
        job = check_job("deepseek-v3", recipe_overrides("deepseek-v3", tmp_path, None) + flags, inputs=False)
        return server_weights(job.config.rollout.servers, job.architecture, job.config.model.dtype)

    # Each layer's query and key-value up-projections and its output projection, and the embedding.
    divided = 61 * 128 * (192 * 1536 + 256 * 512 + 128 * 7168) + 129280 * 7168
    assert weights(8) - weights(1) == pytest.approx(2 * divided * (1 / 2 - 1 / 16))
