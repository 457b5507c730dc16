# A tiny random Qwen3-MoE learns to call a tool and to report its result, on two CPU cores.
run: {dir: runs/agent, device: cpu, steps: 80}
model: {path: "${example:drawers}/model"}
data:
  train: ${example:drawers}/train.jsonl
  eval: ${example:drawers}/eval.jsonl
agent: {function: "${example:drawers}/agent.py:run", tool_parser: hermes}
rollout: {prompts_per_step: 8, group_size: 16, max_new_tokens: 1, max_staleness: 0}
algorithm: {entropy_coef: 0.1}
# At a constant 5e-3, one rare mistake's gradient can undo a policy that is already right.
optimizer: {lr: 2.0e-3, decay: linear, min_lr: 5.0e-4}
eval: {every: {steps: 10}}
