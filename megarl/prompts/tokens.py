"""Between text and the model's token ids."""

import json
from pathlib import Path

from megarl.errors import MegarlError
from megarl.prompts.files import Prompt


class Tokenizer:
    """The model's own tokenizer and chat template."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        from transformers import AutoTokenizer

        try:
            self._tokenizer = AutoTokenizer.from_pretrained(folder)
        except Exception as error:
            raise MegarlError(f"cannot load the tokenizer in {folder}: {error}") from error
        self._vocab_size = vocab_size
        self.stop_ids = _stop_ids(folder) | {self._tokenizer.eos_token_id} - {None}

    def encode(self, prompt: Prompt) -> list[int]:
        templated = bool(self._tokenizer.chat_template)
        if not templated and not isinstance(prompt.content, str):
            raise MegarlError(
                f"prompt {prompt.id!r} is a list of messages, but the model has no chat template"
            )
        text = self._apply_template(prompt) if templated else prompt.content
        # A template writes its own special tokens; adding them again would double the first.
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=not templated)
        if not ids:
            raise MegarlError(f"prompt {prompt.id!r} has no tokens; is the model's tokenizer complete?")
        if max(ids) >= self._vocab_size:  # it would kill the server
            raise MegarlError(
                f"prompt {prompt.id!r} has token {max(ids)}, but the model has only {self._vocab_size} tokens"
            )
        return ids

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))

    def _apply_template(self, prompt: Prompt) -> str:
        content = prompt.content
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        try:
            return str(
                self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            )
        except Exception as error:
            raise MegarlError(f"the chat template refuses prompt {prompt.id!r}: {error}") from error


def _stop_ids(folder: Path) -> set[int]:
    ids: set[int] = set()
    for file in (folder / "config.json", folder / "generation_config.json"):
        if file.exists() and (eos := json.loads(file.read_bytes()).get("eos_token_id")) is not None:
            ids.update(eos if isinstance(eos, list) else [eos])
    return ids
