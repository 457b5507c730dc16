# LoRA on Qwen3-30B-A3B, on 4 GPUs with 80 GB each that train and generate in turns. Not yet run on GPUs.
base: qwen3-30b-a3b.yaml
run: {dir: runs/qwen3-30b-a3b-lora}
lora: {rank: 32}
parallel: {tp: 2, ep: 4}
cluster: {colocate: true, learner_ranks: 4}
rollout: {servers: {count: 1, tp: 4}}
optimizer: {lr: 1.0e-5, weight_decay: 0.0}
slurm: {nodes: 1, gpus_per_node: 4}
