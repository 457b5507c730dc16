"""User code for the runs that test failures."""


def dislike_some(group):
    return "disliked" if (group.prompt_id + group.epoch) % 7 == 0 else None


def broken_reward(response):
    raise ValueError("cannot score this")
