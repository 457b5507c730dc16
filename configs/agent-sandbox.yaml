# The agent of agent.yaml as a separate program, in a bubblewrap sandbox for each episode.
base: agent.yaml
run: {dir: runs/agent-sandbox}
agent:
  function: null
  concurrency: 4
  sandbox:
    command: [python, /agent.py, play]
    judge: [python, /agent.py, judge]
    files: {/agent.py: "${example:drawers}/agent.py"}
    creates_per_second: null
