# GLM-5 on 56 nodes of 8 GPUs with 80 GB each: 40 train, 16 generate. Not yet run on GPUs.
# It needs megarl's extra `sparse-attention`, and DeepEP; learner.dispatcher=alltoall does without that.
base: base/gpu.yaml
run: {dir: runs/glm-5}
model: {path: zai-org/GLM-5}
parallel: {tp: 8, pp: 10, ep: 32}
learner: {dispatcher: deepep}
cluster: {learner_ranks: 320}
rollout:
  servers: {count: 4, tp: 32, ep: 32, nodes: 4, args: {attn_dp_size: 8, enable_dp_lm_head: true}}
checkpoint: {every: {seconds: 14400}}
slurm: {nodes: 56, signal_seconds: 3600}
