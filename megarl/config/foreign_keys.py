"""slime's and verl's usual settings, and what megarl calls them. docs/migrating.md lists the same."""

# For each of our keys: slime's flags, and the ends of verl's keys.
EQUIVALENTS = {
    "model.path": ("hf_checkpoint", "actor_rollout_ref.model.path"),
    "run.dir": ("save", "default_local_dir"),
    "run.steps": ("num_rollout", "total_training_steps"),
    "run.epochs": ("num_epoch", "total_epochs"),
    "data.train": ("prompt_data", "train_files"),
    "data.eval": ("eval_prompt_data", "val_files"),
    "data.prompt_key": ("input_key", ""),
    "data.max_prompt_tokens": ("rollout_max_prompt_len", "max_prompt_length"),
    "reward.function": ("custom_rm_path rm_type", "custom_reward_function.path"),
    "reward.kwargs": ("", "reward_kwargs"),
    "rollout.prompts_per_step": ("rollout_batch_size", "train_batch_size"),
    "rollout.group_size": ("n_samples_per_prompt", "rollout.n"),
    "rollout.max_new_tokens": ("rollout_max_response_len", "max_response_length"),
    "rollout.temperature": ("rollout_temperature", "actor_rollout_ref.rollout.temperature"),
    "rollout.top_p": ("rollout_top_p", "actor_rollout_ref.rollout.top_p"),
    "rollout.function": ("custom_generate_function_path", ""),
    "rollout.replay_routes": ("use_rollout_routing_replay", "enable_rollout_routing_replay"),
    "rollout.servers.tp": ("rollout_num_gpus_per_engine", "rollout.tensor_model_parallel_size"),
    "rollout.servers.args.mem_fraction_static": ("sglang_mem_fraction_static", "gpu_memory_utilization"),
    "filter.equal_rewards": ("dynamic_sampling_filter_path", "filter_groups.enable"),
    "algorithm.advantage": ("advantage_estimator", "adv_estimator"),
    "algorithm.clip": ("eps_clip", "clip_ratio clip_ratio_low"),
    "algorithm.clip_high": ("eps_clip_high", "clip_ratio_high"),
    "algorithm.dual_clip": ("eps_clip_c", "clip_ratio_c"),
    "algorithm.kl_coef": ("kl_loss_coef", "kl_loss_coef"),
    "algorithm.entropy_coef": ("", "entropy_coeff"),
    "algorithm.aggregation": ("calculate_per_token_loss", "loss_agg_mode"),
    "algorithm.updates_per_batch": ("num_steps_per_rollout global_batch_size", "ppo_mini_batch_size"),
    "algorithm.importance.mode": ("use_tis", "rollout_is"),
    "learner.max_tokens_per_microbatch": ("max_tokens_per_gpu", "ppo_max_token_len_per_gpu"),
    "learner.recompute": ("recompute_granularity", "enable_gradient_checkpointing"),
    "parallel.tp": ("tensor_model_parallel_size", "tensor_model_parallel_size"),
    "parallel.pp": ("pipeline_model_parallel_size", "pipeline_model_parallel_size"),
    "parallel.cp": ("context_parallel_size", "context_parallel_size"),
    "parallel.ep": ("expert_model_parallel_size", "expert_model_parallel_size"),
    "optimizer.lr": ("", "optim.lr"),
    "optimizer.warmup_steps": ("lr_warmup_iters", "lr_warmup_steps"),
    "optimizer.offload": ("optimizer_cpu_offload", "optimizer_offload"),
    "lora.rank": ("lora_rank", "lora_rank"),
    "cluster.colocate": ("", "hybrid_engine"),
    "slurm.nodes": ("actor_num_nodes", "nnodes"),
    "eval.every.steps": ("eval_interval", "test_freq"),
    "eval.samples": ("n_samples_per_eval_prompt", "val_kwargs.n"),
    "checkpoint.every.steps": ("save_interval", "save_freq"),
}


def our_key_for(key: str) -> str | None:
    """Our name for a setting of slime's or verl's, wherever in a config it was written."""
    dotted = "." + key.replace("-", "_").lstrip("_")
    matches = [
        (len(theirs), ours)
        for ours, names in EQUIVALENTS.items()
        for theirs in " ".join(names).split()
        if dotted.endswith(f".{theirs}")
    ]
    return max(matches)[1] if matches else None
