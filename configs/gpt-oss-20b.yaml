# gpt-oss-20b on 2 nodes of 8 GPUs with 80 GB each: one trains, one generates. Not yet run on GPUs.
# Its MXFP4 experts are trained and served in bfloat16.
base: base/gpu.yaml
run: {dir: runs/gpt-oss-20b}
model: {path: openai/gpt-oss-20b}
parallel: {tp: 4, ep: 8}
cluster: {learner_ranks: 8}
rollout: {servers: {count: 4, tp: 2}}
slurm: {nodes: 2, signal_seconds: 900}
