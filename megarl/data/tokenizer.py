"""Turning prompts into the model's token ids, through its chat template, and responses back into text."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megarl.config.data import PLACEHOLDER, DataConfig
from megarl.data import escapes
from megarl.data.chat_template import ChatTemplate
from megarl.data.files import Prompt
from megarl.data.messages import Message, UnusableMessage, normalise
from megarl.errors import MegarlError
from megarl.processes.startup import heavy_imports, hidden_packages, import_transformers


def import_without_torch() -> None:
    """Import transformers as if torch were not installed, which saves seconds and hundreds of megabytes.

    Tokenizers work as before, but this process can never load a transformers model. So call it only where
    none of the user's code runs, and before anything has imported torch.
    """
    with heavy_imports(), hidden_packages("torch"):
        import_transformers()
        from transformers import AutoTokenizer  # noqa: F401


class Tokenizer:
    """The model's own tokenizer and chat template."""

    _PIECE = 1 << 16  # characters that `far_exceeds` tokenises at a time

    def __init__(self, folder: Path, vocab_size: int, data: DataConfig, *, own_code: bool = False) -> None:
        """Load the tokenizer in a model's folder. With `own_code`, run the class that comes with it."""
        with heavy_imports():
            from transformers import AutoTokenizer, PreTrainedTokenizerFast

        try:
            # AutoTokenizer would pick a class by name, which keeps only the vocabulary of tokenizer.json and
            # splits text by its own rules. DeepSeek-R1-Distill-Llama then loses every space.
            if (folder / "tokenizer.json").exists() and not own_code:
                self.pretrained: Any = PreTrainedTokenizerFast.from_pretrained(folder)
            else:
                self.pretrained = AutoTokenizer.from_pretrained(folder, trust_remote_code=own_code)
        except Exception as error:
            raise MegarlError(f"cannot load the tokenizer in {folder}: {error}") from error
        self.vocab_size, self._data = vocab_size, data
        self.stop_ids = _stop_ids(folder) | {self.pretrained.eos_token_id} - {None}
        self.template = ChatTemplate(
            self.pretrained, data.chat_template_args, _read(folder / "config.json").get("model_type")
        )

    def templated(self, prompt: Prompt) -> str:
        """The text that the model is given. Raises `MegarlError` if that cannot be what the row says."""
        try:
            messages = self.messages(prompt)
            if self.applies_template:
                return self.template.render(messages, prompt.tools)
        except UnusableMessage as error:
            raise MegarlError(f"{prompt.name}: {error}") from error
        if [message["role"] for message in messages] == ["user"]:
            return str(messages[0]["content"])
        applied = self._data.apply_chat_template
        why = "the model has no chat template" if applied else "data.apply_chat_template is false"
        raise MegarlError(f"{prompt.name} is more than one user message, but {why}")

    def doubts(self, prompt: Prompt) -> Iterator[str]:
        """Yield warnings about a prompt that can be used, but perhaps not as it is meant."""
        if prompt.tools and not (self.applies_template and self.template.shows_tools):
            yield "a row offers tools, but no chat template shows them to the model"
        content = prompt.content
        text = content if isinstance(content, str) else str(content[-1].get("content"))
        if self.applies_template and self.template.is_applied_in(self._in_prompt_template(text)):
            yield (
                "a prompt seems to be templated already, and the chat template wraps it again; "
                "data.apply_chat_template=false gives it to the model as it is"
            )

    def encode(self, prompt: Prompt, limit: int | None = None) -> list[int]:
        """The prompt's token ids. Raises `TooLong` if they are more than `limit`."""
        text = self.templated(prompt)
        if limit is not None and self.far_exceeds(text, limit):
            raise TooLong(f"prompt {prompt.id!r} has {len(text):,} characters")
        # Templated text has its own special tokens; adding them again would double the first.
        first = self.pretrained.bos_token
        ids = self.ids(
            text, add_special_tokens=not (self.applies_template or (first and text.startswith(first)))
        )
        if not ids:
            raise MegarlError(f"{prompt.name} has no tokens; is the model's tokenizer complete?")
        if max(ids) >= self.vocab_size:  # an id past the embedding would crash the server
            raise MegarlError(
                f"{prompt.name} has token {max(ids)}, but the model has only {self.vocab_size} tokens"
            )
        if limit is not None and len(ids) > limit:
            raise TooLong(f"prompt {prompt.id!r} has {len(ids)} tokens")
        return ids

    def far_exceeds(self, text: str, limit: int) -> bool:
        """Whether the text has over twice `limit` tokens, found at a cost that depends only on the limit.

        Tokenising takes about 250 bytes of memory for each token, so a huge text is counted a piece at a time
        until the answer is known. A cut adds a few tokens, which the factor of two allows for.
        """
        if len(text) <= max(self._PIECE, 4 * limit):
            return False
        count = 0
        for start in range(0, len(text), self._PIECE):
            count += len(self.ids(text[start : start + self._PIECE], add_special_tokens=False))
            if count > 2 * limit:
                return True
        return False

    def decode(self, ids: list[int], *, keep_special: bool = False) -> str:
        return str(
            self.pretrained.decode(
                ids, skip_special_tokens=not keep_special, clean_up_tokenization_spaces=False
            )
        )

    @property
    def applies_template(self) -> bool:
        return self._data.apply_chat_template and self.template.exists

    def ids(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return list(self.pretrained.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def _in_prompt_template(self, text: str) -> str:
        return self._data.prompt_template.replace(PLACEHOLDER, text)

    def messages(self, prompt: Prompt, answer: Message | None = None) -> list[Message]:
        """The row's messages, normalised, with `data.prompt_template` and `data.system_prompt` applied."""
        content, data = prompt.content, self._data
        given = [{"role": "user", "content": content}] if isinstance(content, str) else content
        messages = normalise([*given, answer] if answer else given)
        for number, message in enumerate(messages, 1):
            if problem := escapes.lost_backslash(message["content"], escapes.CERTAIN):
                raise UnusableMessage(f"message {number} {problem}")
        if data.prompt_template != PLACEHOLDER:
            last = next((message for message in reversed(messages) if message["role"] == "user"), None)
            if last is None:
                raise UnusableMessage("there is no user's text for data.prompt_template")
            last["content"] = self._in_prompt_template(last["content"])
        if data.system_prompt and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": data.system_prompt})
        return messages


class TooLong(Exception):
    """The prompt leaves no room for a whole response."""


def _read(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file.exists() else {}


def _stop_ids(folder: Path) -> set[int]:
    """The end-of-sequence ids that the model's configs name. A chat model often has several."""
    ids: set[int] = set()
    for file in (folder / "config.json", folder / "generation_config.json"):
        values = _read(file)
        for section in (values, values.get("text_config") or {}):
            if (eos := section.get("eos_token_id")) is not None:
                ids.update(eos if isinstance(eos, list) else [eos])
    return ids
