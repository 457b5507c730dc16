# Nemotron 3 Nano on 2 nodes of 8 GPUs with 80 GB each: one trains, one generates. Not yet run on GPUs.
# It needs megarl's extra `mamba`.
base: base/gpu.yaml
run: {dir: runs/nemotron-3-nano}
model: {path: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16}
parallel: {tp: 4, ep: 8}
cluster: {learner_ranks: 8}
rollout: {servers: {count: 4, tp: 2}}
slurm: {nodes: 2, signal_seconds: 900}
