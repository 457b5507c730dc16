"""Putting the page together. The template escapes every value, so a model's text stays text."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from megarl.errors import MegarlError, printable
from megarl.monitor.report import charts
from megarl.monitor.report.runs import Run, read_runs
from megarl.rundir.configs import flat_settings
from megarl.storage.atomic import write_atomically


class _Panel(NamedTuple):
    title: str
    keys: tuple[str, ...]
    log: bool = False


_TRAINING = (
    _Panel("Entropy", ("train/entropy",)),
    _Panel("Logprob gap: mean, and max dashed", ("train/logprob_gap_mean", "train/logprob_gap_max"), True),
    _Panel("Staleness: mean, and max dashed", ("rollout/staleness_mean", "rollout/staleness_max")),
    _Panel("Gradient norm", ("train/grad_norm",), True),
    _Panel("Response tokens", ("rollout/response_tokens",)),
    _Panel("Share of responses that were cut off", ("rollout/truncated",)),
    _Panel("Learning rate", ("train/lr",)),
    _Panel("Share of tokens clipped", ("train/clip_fraction",)),
    _Panel("KL to the reference", ("train/reference_kl",)),
    _Panel("KL from the rollout to the learner", ("train/rollout_kl",), True),
    _Panel("KL to the teacher", ("train/teacher_kl",)),
    _Panel("Loss, and held-out loss dashed", ("train/loss", "eval/loss")),
    _Panel("Share of groups whose rewards differ", ("rollout/signal",)),
    _Panel("Busiest expert, over an even share", ("train/expert_load_max",)),
)


def write_report(paths: Sequence[Path], out: Path) -> None:
    """Write one HTML page that compares the runs in these folders."""
    runs = read_runs(paths)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["image"] = lambda svg: f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    environment.filters["text"] = lambda text: printable(text, keep="\n\t")
    drawn = [(panel.title, charts.curves(runs, panel.keys, log=panel.log)) for panel in _panels(runs)]
    page = environment.from_string(Path(__file__).with_name("page.html").read_text()).render(
        curves=[(title, svg) for title, svg in drawn if svg],
        differences=_differences(runs),
        runs=[_details(run, number) for number, run in enumerate(runs)],
    )
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, page.encode(errors="backslashreplace"))
    except OSError as error:
        raise MegarlError(f"cannot write {out}: {error.strerror}") from None


def _panels(runs: Sequence[Run]) -> list[_Panel]:
    """Choose the charts: the usual ones, and one for each held-out set and kind of failure that occurs."""
    nonzero = sorted({key for run in runs for line in run.lines for key, value in line.items() if value})
    panels = [_Panel("Training reward", ("rollout/reward",)), _Panel("Held-out reward", ("eval/reward",))]
    if "rollout/dropped" in nonzero:
        panels.append(_Panel("Training reward before filtering", ("rollout/unfiltered_reward",)))
    for part in sorted({key.partition("/score/")[2] for key in nonzero} - {""}):
        keys = f"rollout/score/{part}", f"eval/score/{part}"
        panels.append(_Panel(f"Score {part}: training, and held-out dashed", keys))
    sources = [key for key in nonzero if key.startswith("rollout/source/")]
    panels += [_Panel(f"Training reward: {key.split('/')[2]}", (key,)) for key in sources if len(sources) > 1]
    for key in nonzero:
        name = key.removeprefix("eval/")
        if name != key and name.endswith("/reward") and "/score/" not in key:
            panels.append(_Panel(f"Held-out reward: {name.removesuffix('/reward')}", (key,)))
    ks = [int(key.removeprefix("eval/pass@")) for key in nonzero if key.startswith("eval/pass@")]
    if ks and max(ks) > 1:
        panels.append(
            _Panel(f"Held-out pass@{max(ks)}, and pass@1 dashed", (f"eval/pass@{max(ks)}", "eval/pass@1"))
        )
    failures = [key for key in nonzero if key.startswith("rollout/reward_")]
    return [
        *panels,
        *_TRAINING,
        *(_Panel(f"Share not scored: {key.partition('_')[2]}", (key,)) for key in failures),
    ]


def _details(run: Run, number: int) -> dict[str, Any]:
    """What the template shows of one run, the `number`th on the page."""
    figures = [("Time by phase", charts.time_by_phase(run))]
    for snapshot in run.expert_loads:
        figures.append(
            (f"Expert load at step {snapshot['step']}", charts.expert_load(snapshot["expert_load"]))
        )
    seconds = sum(sum(run.series(f"perf/{phase}_seconds")[1]) for phase in charts.PHASES)
    return {
        "name": run.name,
        "colour": charts.colour(number),
        "steps": run.lines[-1]["step"],
        "reward": _change(run, "rollout/reward"),
        "held_out": _change(run, "eval/reward"),
        "time": f"{seconds / 3600:.1f} h" if seconds > 3600 else f"{seconds:.0f} s",
        "figures": [(title, svg) for title, svg in figures if svg],
        "snapshots": run.snapshots,
        "config": run.config,
    }


def _differences(runs: Sequence[Run]) -> dict[str, list[str]]:
    """The keys in which the runs' configs differ, with each run's value."""
    settings = [flat_settings(run.config) for run in runs]
    keys = dict.fromkeys(key for each in settings for key in each if key != "run.dir")
    rows = {key: [each.get(key, "unset") for each in settings] for key in keys}
    return {key: values for key, values in rows.items() if len(set(values)) > 1}


def _change(run: Run, key: str) -> str:
    _, values = run.series(key)
    return f"{values[0]:.3f} → {values[-1]:.3f}" if values else "none"
