# DeepSeek-V3 on 72 nodes of 8 GPUs with 80 GB each. Not yet run on GPUs.
base: base/gpu.yaml
run: {dir: runs/deepseek-v3}
model: {path: deepseek-ai/DeepSeek-V3}
parallel: {tp: 2, pp: 16, ep: 32}
cluster: {learner_ranks: 512}
rollout: {servers: {count: 2, tp: 32, ep: 32, nodes: 4}}
slurm: {nodes: 72}
