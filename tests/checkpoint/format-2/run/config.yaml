run:
  dir: run
  device: cpu
  seed: 0
  steps: 4
  epochs: null
  branch_from: null
model:
  path: model
  dtype: float32
  trust_remote_code: false
data:
  train: train.jsonl
  eval: null
  prompt_key: prompt
  label_key: label
  id_key: id
  tools_key: tools
  answered: false
  apply_chat_template: true
  system_prompt: null
  prompt_template: '{prompt}'
  chat_template_args: {}
  max_prompt_tokens: null
reward:
  function: megarl.examples.tiny:reward
  by_source: {}
  kwargs: {}
  timeout: 60.0
  failure_score: null
  max_failures_in_a_row: 64
  processes: null
  concurrency: 64
  memory_mb: 4096
  retries: 2
  token_variable: null
  code:
    runner: bubblewrap
    url: null
    seconds: 6
    memory_mb: 1024
    output_mb: 16
    cases_per_request: 20
agent:
  function: null
  timeout: 1800.0
  concurrency: 256
  retries: 2
  max_turns: 256
  max_tokens: 262144
  penalty: null
  tool_parser: null
  gateway:
    host: 127.0.0.1
    max_request_mb: 8
  sandbox:
    command: null
    setup: []
    judge: null
    files: {}
    judge_files: {}
    variables: []
    provider: bubblewrap
    options: {}
    stage_timeout: 600.0
    creates_per_second: 3.0
    burst: 8
rollout:
  prompts_per_step: 2
  group_size: 3
  max_new_tokens: 12
  temperature: 1.0
  top_p: 0.9
  top_k: -1
  stop: []
  function: null
  episode_timeout: 3600.0
  max_staleness: 1
  fresh_every: 50
  replay_routes: true
  workers: 1
  request_timeout: 3600.0
  retries: 5
  buffer: null
  servers:
    count: 1
    tp: 1
    ep: 1
    nodes: 1
    quantization: null
    urls: []
    args: {}
    start_timeout: 1800.0
    hang_timeout: 300.0
    max_restarts: 3
teacher:
  path: null
  urls: []
  servers:
    count: 1
    tp: 1
    ep: 1
    nodes: 1
    quantization: null
    urls: []
    args: {}
    start_timeout: 1800.0
    hang_timeout: 300.0
    max_restarts: 3
  by_source: {}
filter:
  equal_rewards: false
  function: null
  retire_above: null
  retire_share: 0.2
  max_drops_in_a_row: 10000
algorithm:
  loss: grpo
  advantage: grpo
  aggregation: token-mean
  clip: 0.2
  clip_high: null
  dual_clip: null
  proximal: rollout
  importance:
    mode: none
    low: 0.0
    high: 2.0
  entropy_coef: 0.1
  kl_coef: 0.0
  distill_coef: 0.0
  aux_loss_coef: 0.0
  overlong:
    tokens: 0
    penalty: 1.0
  updates_per_batch: 1
lora:
  rank: 2
  alpha: null
  targets: null
parallel:
  tp: 1
  pp: 1
  vpp: null
  cp: 1
  ep: 1
  etp: 1
  layers_per_stage: null
learner:
  backend: torch
  kernels: torch
  max_tokens_per_microbatch: 4096
  freeze: []
  recompute: false
  share_prefixes: null
  overlap_grad_reduce: false
  overlap_param_gather: false
  bucket_size: null
  dispatcher: alltoall
  peak_tflops: null
megatron: {}
optimizer:
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 0.001
  weight_decay: 0.0
  clip_grad: 1.0
  warmup_steps: 0
  decay: constant
  min_lr: 0.0
  offload: false
  loss_scale:
    initial: 65536.0
    minimum: 1.0
    window: 100
    hysteresis: 1
  max_skips: 16
sync:
  transport: sharded
  link: null
  pause: abort
  delta: false
  bucket_mb: 4.0
  timeout: 300.0
  max_logprob_gap: 0.25
checkpoint:
  every:
    steps: 2
    epochs: null
    seconds: null
  keep: 2
  background: false
export:
  every:
    steps: 2
    epochs: null
    seconds: null
  keep: null
  best: null
eval:
  every:
    steps: 50
    epochs: null
    seconds: null
  in_run: true
  samples: 1
  temperature: null
  top_p: 1.0
  top_k: -1
  max_new_tokens: null
  pass_score: 1.0
  pass_key: null
  watch:
    runner: local
    jobs: 1
    attempts: 2
monitor:
  dump_samples: true
  dump_routes: true
  stall_seconds: 300.0
  tensorboard: false
  wandb:
    project: null
    entity: null
    name: null
    mode: online
cluster:
  learner_ranks: null
  colocate: false
  ray_address: null
  server_nodes: 0
  threads: null
  timeout: 1800.0
  gpu_memory_gib: 80.0
  check_memory: true
resources:
  controller:
    cpus: 0
    memory_gib: 0.0
  worker:
    cpus: 0
    memory_gib: 0.0
    gpus: 0
  server:
    cpus: 0
    memory_gib: 0.0
slurm:
  nodes: 1
  gpus_per_node: 8
  cpus_per_node: null
  memory: null
  partition: null
  account: null
  time: null
  signal_seconds: 600
  throttle: null
  options: []
  srun_options: []
  container:
    image: null
    program: apptainer
    binds: []
    options: []
    python: python
