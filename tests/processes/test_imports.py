"""What each role leaves unimported. torch alone takes seconds and hundreds of megabytes."""

import json
import os
import subprocess
import sys

from megarl.config.data import DataConfig
from megarl.data.tokenizer import Tokenizer
from megarl.models.families import FAMILIES
from tests.support.runs import SEARCH_PATH, write_job

COMMAND = """
from megarl.cli import commands
from megarl.cluster import launcher
launcher.launch = lambda *_: 0
commands.app(["train", sys.argv[1]], standalone_mode=False)
"""
WORKER = """
import json, pathlib
import megarl.rollout.actors
from megarl.config.data import DataConfig
from megarl.data.tokenizer import Tokenizer, import_without_torch
import_without_torch()
tokenizer = Tokenizer(pathlib.Path(sys.argv[1]), 10**6, DataConfig(train="unused"))
ids = tokenizer.pretrained.encode(sys.argv[2])
from transformers import AutoConfig
for family in sys.argv[3:]:  # AutoTokenizer would silently choose another class if a config did not load
    AutoConfig.for_model(family)
kind = type(tokenizer.pretrained).__name__
print(json.dumps([kind, ids, tokenizer.decode(ids), sorted(tokenizer.stop_ids)]))
"""


def run_without_torch(program, *arguments):
    program = f"import sys\n{program}\nassert 'torch' not in sys.modules, 'it imported torch'"
    environment = os.environ | {"PYTHONPATH": SEARCH_PATH}
    command = [sys.executable, "-c", program, *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_train_command_checks_a_job_without_torch(tmp_path, moe_model):
    assert run_without_torch(COMMAND, write_job(tmp_path, moe_model)) == ""


def test_a_worker_tokenises_alike_without_torch(moe_model):
    text = "12 + 30=42\né"
    tokenizer = Tokenizer(moe_model, 10**6, DataConfig(train="unused"))
    ids = tokenizer.pretrained.encode(text)
    expected = [type(tokenizer.pretrained).__name__, ids, tokenizer.decode(ids), sorted(tokenizer.stop_ids)]
    assert json.loads(run_without_torch(WORKER, moe_model, text, *FAMILIES.keys() - {"kimi_k2"})) == expected


def test_a_rank_does_not_import_ray_before_it_has_made_rays_settings():
    program = "import sys, megarl.job.rank, megarl.job.launch; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
