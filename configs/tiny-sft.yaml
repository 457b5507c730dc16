# SFT of the quickstart's model on 320 of its rows: the first stage of docs/post-training.md.
base: tiny.yaml
run: {dir: runs/tiny-sft, steps: 20}
reward: {function: null}
rollout: {prompts_per_step: 16}
algorithm: {loss: sft, entropy_coef: 0.0}
optimizer: {lr: 3.0e-3}
