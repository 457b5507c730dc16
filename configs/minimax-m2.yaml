# MiniMax-M2 on 16 nodes of 8 GPUs with 80 GB each: 12 train, 4 generate. Not yet run on GPUs.
base: base/gpu.yaml
run: {dir: runs/minimax-m2}
model: {path: MiniMaxAI/MiniMax-M2}
parallel: {tp: 8, pp: 12, ep: 8}
cluster: {learner_ranks: 96}
rollout: {servers: {count: 4, tp: 8, ep: 8}}
checkpoint: {every: {seconds: 7200}}
slurm: {nodes: 16, signal_seconds: 1800}
