# What the GPU recipes share. Give each your prompts: data.train=... data.eval=...
# docs/planning.md gives the reasons for their layouts.
run: {device: cuda, steps: 500}
reward: {function: math}
rollout:
  prompts_per_step: 128
  group_size: 8
  max_new_tokens: 8192
  workers: 4
  # Left to itself, SGLang runs more requests than it has CUDA graphs for.
  servers: {args: {max_running_requests: 512}}
sync: {pause: in_place}
algorithm: {clip_high: 0.28}
learner: {max_tokens_per_microbatch: 16384, recompute: true, overlap_grad_reduce: true}
optimizer: {lr: 1.0e-6, warmup_steps: 10, betas: [0.9, 0.98], weight_decay: 0.1}
checkpoint: {every: {seconds: 3600}}
eval: {every: {steps: 25}}
# Each recipe's signal_seconds is ten minutes for a step, and then its checkpoint at 5 GB/s or less.
slurm: {gpus_per_node: 8, time: "24:00:00"}
