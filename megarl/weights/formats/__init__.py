"""The two ways in which weights are stored: Hugging Face safetensors and Megatron torch_dist."""
