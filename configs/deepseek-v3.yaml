# DeepSeek-V3 on 48 nodes of 8 GPUs with 80 GB each: 32 train, 16 generate. Not yet run on GPUs.
# It needs DeepEP; learner.dispatcher=alltoall does without.
base: base/gpu.yaml
run: {dir: runs/deepseek-v3}
model: {path: deepseek-ai/DeepSeek-V3}
parallel: {tp: 8, pp: 8, ep: 32}
learner: {dispatcher: deepep}
megatron: {moe_shared_expert_overlap: true}
cluster: {learner_ranks: 256}
rollout:
  # Tensor parallelism does not divide a latent cache, so without DP attention 16 GPUs hold 16 copies.
  servers: {count: 8, tp: 16, ep: 16, nodes: 2, quantization: fp8, args: {attn_dp_size: 8, enable_dp_lm_head: true}}
# FP8's noise must be weighted, and not clipped as if it were learning.
algorithm: {proximal: learner, importance: {mode: truncate, high: 2.0}}
checkpoint: {every: {seconds: 14400}}
slurm: {nodes: 48, signal_seconds: 3600}
