"""Moving weights between holders: files, Megatron ranks and SGLang ranks."""
