# The pretrained MoE Granite 3.1 1B on maths problems, on a CPU (run with 24 GiB). It trains two layers.
#   megarl train granite data.train=gsm8k.jsonl
run: {dir: runs/granite, device: cpu, steps: 3}
model: {path: ibm-granite/granite-3.1-1b-a400m-instruct}
data:
  train: ???
  system_prompt: Solve the problem in a few short steps, and put the final number in \boxed{}.
reward: {function: math}
rollout:
  prompts_per_step: 4
  group_size: 4
  max_new_tokens: 160
  max_staleness: 0
  replay_routes: true
  servers: {args: {max_total_tokens: 6144}}
learner:
  max_tokens_per_microbatch: 1024
  freeze: [model.embed_tokens.*, "model.layers.?.*", "model.layers.1?.*", "model.layers.2[01].*"]
optimizer: {lr: 1.0e-5}
