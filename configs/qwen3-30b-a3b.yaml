# Qwen3-30B-A3B on 2 nodes of 8 GPUs with 80 GB each. Not yet run on GPUs.
base: base/gpu.yaml
run: {dir: runs/qwen3-30b-a3b}
model: {path: Qwen/Qwen3-30B-A3B}
parallel: {tp: 2, pp: 3, ep: 4}
cluster: {learner_ranks: 12}
rollout: {servers: {count: 2, tp: 2}}
slurm: {nodes: 2}
