# GLM-4.5-Air on 12 nodes of 8 GPUs with 80 GB each. Not yet run on GPUs.
base: base/gpu.yaml
run: {dir: runs/glm-4.5-air}
model: {path: zai-org/GLM-4.5-Air}
parallel: {tp: 2, pp: 4, ep: 16}
cluster: {learner_ranks: 64}
rollout: {servers: {count: 8, tp: 4, ep: 4}}
slurm: {nodes: 12}
