# DeepSeek-V4-Flash on 32 nodes of 8 GPUs with 80 GB each: 16 train, 16 generate. Not yet run on GPUs.
# It needs Hopper or later, FlashMLA and megarl's extra `compressed-attention`. The servers hold bfloat16.
base: base/gpu.yaml
run: {dir: runs/deepseek-v4-flash}
model: {path: deepseek-ai/DeepSeek-V4-Flash}
parallel: {cp: 4, pp: 8, ep: 8}
cluster: {learner_ranks: 128}
rollout:
  servers: {count: 8, tp: 16, ep: 16, nodes: 2, args: {attn_dp_size: 2, enable_dp_lm_head: true}}
checkpoint: {every: {seconds: 7200}}
slurm: {nodes: 32, signal_seconds: 1800}
