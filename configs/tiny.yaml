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
  replay_routes: true
# At this learning rate stale tokens get extreme ratios, which the dual clip and the decay tame.
algorithm: {entropy_coef: 0.1, dual_clip: 3.0}
parallel: {ep: 2}
optimizer: {lr: 2.0e-3, decay: linear, min_lr: 5.0e-4}
eval: {every: {steps: 10}}
