# What the GPU recipes share. Give each your prompts: data.train=... data.eval=...
run: {device: cuda, steps: 500}
reward: {function: math}
rollout:
  prompts_per_step: 128
  group_size: 8
  max_new_tokens: 8192
  max_staleness: 1
  workers: 4
algorithm: {clip_high: 0.28}
learner: {max_tokens_per_microbatch: 16384, recompute: true}
optimizer: {lr: 1.0e-6, warmup_steps: 10}
checkpoint: {every: {seconds: 3600}}
eval: {every: {steps: 25}}
slurm: {gpus_per_node: 8, time: "24:00:00"}
