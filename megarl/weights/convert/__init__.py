"""Converting between Hugging Face safetensors and Megatron torch_dist, a bucket at a time."""
