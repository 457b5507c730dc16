# Qwen3-30B-A3B on one node of 8 GPUs with 80 GB each, which train and generate in turns. Not yet run on GPUs.
base: qwen3-30b-a3b.yaml
run: {dir: runs/qwen3-30b-a3b-one-node}
cluster: {colocate: true}
slurm: {nodes: 1}
