"""Prints the plan's memory beside the traced memory, for the first and last stage of GPU recipes."""

import argparse
import tempfile
from pathlib import Path

_GIB = 1 << 30


def main() -> None:
    # These import torch. The traced process imports this module too, and must load the driver's stub first.
    from tests.rehearsal.recipe_rank import recipe_job, trace_rank
    from tests.support.recipes import TRACED, write_shapes

    parser = argparse.ArgumentParser(prog="python -m tests.rehearsal.memory_table", description=__doc__)
    parser.add_argument("recipe", nargs="?", choices=TRACED, help="all of them if left out")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--expert-load", type=float, default=1.0, help="as a multiple of an even share")
    parser.add_argument("--tensors", action="store_true", help="list the large tensors at each peak")
    options = parser.parse_intermixed_args()

    print("| Recipe | Stage | Total, planned | Peak, traced | Activations, planned | Traced |")
    print("|---|--:|--:|--:|--:|--:|")
    for recipe in [options.recipe] if options.recipe else TRACED:
        with tempfile.TemporaryDirectory() as folder:
            job = recipe_job(recipe, write_shapes(recipe, Path(folder)), options.overrides)
            for stage in sorted({0, job.config.parallel.pp - 1}):
                trace = trace_rank(job, stage, options.expert_load)
                sizes = trace.planned.total, trace.peak.bytes, trace.planned.activations, trace.activations
                print(f"| `{recipe}` | {stage} |", *(f"{size / _GIB:.2f} |" for size in sizes), flush=True)
                if options.tensors:
                    print(trace.peak)


if __name__ == "__main__":
    main()
