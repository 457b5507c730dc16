"""A fused LM head and gradient-buffer kernels, each with a torch and a Triton back end."""

from megarl_kernels.grad_buffers import scale_, sum_of_squares
from megarl_kernels.logprob import linear_logprob
from megarl_kernels.token_loss import linear_token_loss

__all__ = ["linear_logprob", "linear_token_loss", "scale_", "sum_of_squares"]
