# The pretrained SmolLM2-135M-Instruct learns to give a person's age, briefly. It runs on two CPU cores.
run: {dir: runs/smollm2, device: cpu, steps: 20}
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data:
  train: ${example:ages}/train.jsonl
  eval: ${example:ages}/eval.jsonl
reward: {function: "megarl.examples.ages:reward"}
rollout:
  prompts_per_step: 4
  group_size: 4
  max_new_tokens: 10
  temperature: 0.8
  max_staleness: 0
optimizer: {lr: 2.0e-5}
eval: {every: {steps: 10}}
