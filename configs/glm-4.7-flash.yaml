# GLM-4.7-Flash on 2 nodes of 8 GPUs with 80 GB each: one trains, one generates. Not yet run on GPUs.
base: base/gpu.yaml
run: {dir: runs/glm-4.7-flash}
model: {path: zai-org/GLM-4.7-Flash}
parallel: {tp: 4, ep: 8}
cluster: {learner_ranks: 8}
rollout: {servers: {count: 2, tp: 4, ep: 4, args: {attn_dp_size: 4, enable_dp_lm_head: true}}}
slurm: {nodes: 2, signal_seconds: 900}
