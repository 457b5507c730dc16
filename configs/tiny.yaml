# A tiny random Qwen3-MoE learns to copy three digits, on two CPU cores and with no download.
run: {dir: runs/tiny, device: cpu, steps: 80}
model: {path: "${example:tiny}/model"}
data:
  train: ${example:tiny}/train.jsonl
  eval: ${example:tiny}/eval.jsonl
reward: {function: "megarl.examples.tiny:reward"}
rollout:
  prompts_per_step: 32
  group_size: 8
  max_new_tokens: 3
  max_staleness: 1
  replay_routes: true
algorithm: {entropy_coef: 0.1}
parallel: {ep: 2}
optimizer: {lr: 2.0e-3}
eval: {every: {steps: 10}}
