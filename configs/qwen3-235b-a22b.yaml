# Qwen3-235B-A22B on 20 nodes of 8 GPUs with 80 GB each. Not yet run on GPUs.
base: base/gpu.yaml
run: {dir: runs/qwen3-235b-a22b}
model: {path: Qwen/Qwen3-235B-A22B}
parallel: {tp: 4, pp: 8, ep: 16}
cluster: {learner_ranks: 128}
rollout: {servers: {count: 4, tp: 8, ep: 8}}
slurm: {nodes: 20}
