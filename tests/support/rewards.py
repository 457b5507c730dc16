def noisy_reward(response: str, label: str) -> float:
    """Differs between almost any two responses, so that a random model gets a gradient."""
    return sum(map(ord, response + label)) % 17 / 16
