# The pretrained MoE Granite 3.1 1B-A400M learns, with LoRA on its attention and experts, to answer with a
# number alone. It runs on two CPU cores with 24 GiB.
run: {dir: runs/granite, device: cpu, steps: 12}
model: {path: ibm-granite/granite-3.1-1b-a400m-instruct}
data:
  train: ${example:ages}/train.jsonl
  eval: ${example:ages}/eval.jsonl
reward: {function: "megarl.examples.ages:reward"}
lora: {rank: 8}
rollout:
  prompts_per_step: 4
  group_size: 8
  max_new_tokens: 5
  max_staleness: 0
  replay_routes: true
  servers: {args: {max_total_tokens: 4096}}
learner: {max_tokens_per_microbatch: 1024}
optimizer: {lr: 5.0e-4}
eval: {every: {steps: 3}}
