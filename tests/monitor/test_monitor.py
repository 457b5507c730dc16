import contextlib
import io
import os
import time

import pytest

from megarl.config.monitor import MonitorConfig
from megarl.monitor.console import Console
from megarl.monitor.monitor import Monitor
from megarl.rundir.folder import RunFolder
from megarl.rundir.samples import Example

METRICS = {
    "rollout/reward": 0.25,
    "rollout/signal": 0.0,
    "train/logprob_gap_max": 2e-6,
    "rollout/staleness_max": 1,
}


@pytest.fixture
def shown():
    return io.StringIO()


@pytest.fixture
def monitor(shown, tmp_path):
    return Monitor(MonitorConfig(stall_seconds=0.2), RunFolder(str(tmp_path)), Console(shown, steps=20))


def step(monitor, number, examples=(), **changes):
    for name in ("wait", "train", "sync"):
        with monitor.phase(name):
            pass
    monitor.trained(number, METRICS | changes, examples, [], None)


def test_a_step_is_one_line(monitor, shown):
    step(monitor, 2)
    assert shown.getvalue().startswith("step  2/20  reward 0.250  gap 2.0e-06  stale 1  wait ")
    assert shown.getvalue().count("\n") == 1


def test_the_line_has_the_shares_of_episodes_that_were_penalised_or_left_out(monitor, shown):
    step(
        monitor,
        2,
        **{"rollout/reward_penalised": 0.25, "rollout/reward_error": 0.5, "rollout/reward_nan": 0.1},
    )
    assert "penalised 25%  failed 60%" in shown.getvalue()


def test_a_models_text_stays_text(monitor, shown):
    step(monitor, 1, [Example("[bold]a[/] :smile:", "\x1b[2J\r\n\u202e[/x]", 1.0, False)])
    assert shown.getvalue().splitlines()[1] == r"    1.00  [bold]a[/] :smile:  ->  \x1b[2J\r\n\u202e[/x]"


def test_a_terminal_that_has_hung_up_does_not_end_the_run():
    (main, terminal), survived = os.openpty(), False
    os.close(main)
    with contextlib.suppress(OSError), os.fdopen(terminal, "w", buffering=1) as stream:
        with pytest.raises(OSError, match="Input/output error"):
            os.write(terminal, b"x")
        console = Console(stream, steps=2)
        console.say("Stopped")
        console.close()
        survived = True
    assert survived


def test_steps_on_end_with_no_signal_get_a_warning(monitor, shown):
    for number in range(1, 20):
        step(monitor, number, **{"rollout/signal": float(number == 10)})
    assert "warning" not in shown.getvalue()
    step(monitor, 20)
    assert "warning: for 10 steps" in shown.getvalue()


@pytest.mark.timeout(60)
def test_a_stalled_run_says_what_it_waits_for(monitor, shown):
    monitor.detail = "0 of 2 servers up"
    with monitor.phase("wait"):
        while not shown.getvalue():
            time.sleep(0.05)
    assert "still waiting for rollouts after" in shown.getvalue()
    assert "(0 of 2 servers up)" in shown.getvalue()
