# Qwen3.5-35B-A3B on 3 nodes of 8 GPUs with 80 GB each: two train, one generates. Not yet run on GPUs.
# It needs megarl's extra `delta-net`.
base: base/gpu.yaml
run: {dir: runs/qwen3.5-35b-a3b}
model: {path: Qwen/Qwen3.5-35B-A3B}
parallel: {tp: 2, ep: 8}
cluster: {learner_ranks: 16}
rollout: {servers: {count: 4, tp: 2}}
slurm: {nodes: 3, signal_seconds: 900}
