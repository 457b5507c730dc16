"""SGLang's `torch_native` attention back end, with its loop over requests replaced by tiles."""

from typing import Any

from sglang.srt.layers.attention import torch_native_backend
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.mem_cache.memory_pool import KVWriteLoc, window_write_locs
from torch import Tensor

from megarl.cpu.sglang.tiles import RequestTile, attend, plan_tiles


def stand_in() -> None:
    torch_native_backend.TorchNativeAttnBackend = TiledBackend


class TiledBackend(torch_native_backend.TorchNativeAttnBackend):
    """Causal attention, grouped-query or latent, with sliding windows, sinks and chosen keys."""

    def init_forward_metadata(self, forward_batch: Any) -> None:
        super().init_forward_metadata(forward_batch)
        self._tiles: dict[tuple[int | None, bool], list[RequestTile]] = {}  # layers of one kind share a plan

    def get_cpu_graph_seq_len_fill_value(self) -> int:
        """The length of the dummy requests with which DP attention pads a batch."""
        return 1

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
        topk_indices: Tensor | None = None,
    ) -> Tensor:
        if layer.is_cross_attention or layer.attn_type != AttentionType.DECODER or layer.logit_cap:
            raise NotImplementedError("on a CPU, attention must be causal and its logits must have no cap")
        if save_kv_cache and k is not None:
            in_window_pool = window_write_locs(self.runner_ids, self.swa_out_cache_loc)
            slots = KVWriteLoc(forward_batch.out_cache_loc, window_locs=in_window_pool)
            self.kv_layers.layer(layer.layer_id).store(layer, slots, k, v)
        window = layer.sliding_window_size if layer.sliding_window_size not in (None, -1) else None
        cache = self.kv_layers.read(layer.layer_id)
        return attend(
            self.tiles(forward_batch, layer.layer_id, window),
            q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim),
            cache.key(),
            cache.value(),
            layer.scaling,
            window=window,
            sinks=sinks,
            chosen=topk_indices,
        ).flatten(1)

    forward_decode = forward_extend

    def tiles(self, batch: Any, layer_id: int, window: int | None) -> list[RequestTile]:
        """This pass's tiles for one layer."""
        # SGLang may keep the layers with a window in a smaller pool, which numbers its slots anew.
        pool = IdSpaceKind.SLIDING_WINDOW
        own_pool = self.use_sliding_window_kv_pool and self.kv_layers.plays(layer_id, pool)
        if (window, own_pool) not in self._tiles:
            requests, lengths = batch.req_pool_indices.tolist(), batch.seq_lens.tolist()
            new = [1] * len(lengths) if batch.forward_mode.is_decode() else batch.extend_seq_lens.tolist()
            tiles = plan_tiles(self.req_to_token_pool.req_to_token, requests, lengths, new, window)
            if own_pool:
                tiles = [tile._replace(slots=self.runner_ids.ids_in(pool, tile.slots)) for tile in tiles]
            self._tiles[window, own_pool] = tiles
        return self._tiles[window, own_pool]
