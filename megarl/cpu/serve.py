"""`python -m megarl.cpu.serve FLAGS` is `python -m sglang.launch_server FLAGS` on a CPU."""

import argparse
import os
import runpy
import sys
import tempfile

from megarl.cpu.sglang import FLAGS, import_sglang, install
from megarl.processes.startup import heavy_imports


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--tp-size", "--tp", "--tensor-parallel-size", type=int, default=1)
    parser.add_argument("--model-path", "--model", required=True)
    args = parser.parse_known_args()[0]
    # Without these SGLang looks for its own address on the network, and listens on every interface.
    os.environ.setdefault("SGLANG_HOST_IP", "127.0.0.1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault(
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", f"file://{tempfile.mkdtemp()}/rendezvous"
    )
    with heavy_imports():
        import_sglang()  # before transformers, whose imports it trims
        from transformers import PreTrainedConfig

        install(args.tp_size, PreTrainedConfig.get_config_dict(args.model_path)[0])
    sys.argv[1:1] = FLAGS
    runpy.run_module("sglang.launch_server", run_name="__main__")


if __name__ == "__main__":
    main()
