# The agent's task, with a rollout function that works in tokens and needs no gateway.
base: agent.yaml
run: {dir: runs/tiny-function}
agent: {function: null}
rollout: {function: "megarl.examples.drawers_rollout:run"}
