"""All that lets Megatron and SGLang run without a GPU. Nothing else in megarl patches a library."""
