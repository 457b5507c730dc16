run: {dir: run, device: cpu, steps: 4}
model: {path: model}
data: {train: train.jsonl}
reward: {function: "megarl.examples.tiny:reward"}
rollout: {prompts_per_step: 2, group_size: 3, max_new_tokens: 12, max_staleness: 1, top_p: 0.9}
lora: {rank: 2}
algorithm: {entropy_coef: 0.1}
optimizer: {lr: 0.01, eps: 1.0e-3}
checkpoint: {every: {steps: 2}}
monitor: {dump_samples: true, tensorboard: false}
