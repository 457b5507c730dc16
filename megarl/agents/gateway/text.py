"""Tokenising a conversation and decoding a reply incrementally, a part at a time."""

import re
from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from megarl.agents.gateway.protocol import ApiError
from megarl.agents.gateway.trie import TextPiece
from megarl.data.tokenizer import Tokenizer
from megarl.errors import MegarlError

_CONTEXT_TOKENS = 8  # whether a token's text begins with a space may depend on those before it


class Codec:
    """Tokenises the new part of a conversation, so that it can follow the ids of earlier turns."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        pretrained = tokenizer.pretrained
        if not tokenizer.template.exists:
            raise MegarlError("an agent needs a model with a chat template, and model.path has none")
        if not hasattr(pretrained, "backend_tokenizer"):
            raise MegarlError("an agent needs a model with a tokenizer.json, and model.path has none")
        self.backend = pretrained.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.stop_ids, self._vocab_size = tokenizer.stop_ids, tokenizer.vocab_size
        added = self.backend.get_added_tokens_decoder()
        self.special = {number for number, token in added.items() if token.special}
        # For `encode`: a special token that does not swallow the white space after it.
        self._anchor = next((added[n].content for n in sorted(self.special) if not added[n].rstrip), "")
        words = sorted((token.content for token in added.values() if token.content.strip()), key=len)
        self._added_tokens = re.compile("|".join(map(re.escape, reversed(words))))
        self._longest_added = len(words[-1]) if words else 0

    def splits_added_token(self, text: str, at: int) -> bool:
        """Whether position `at` of the text is inside one of the added tokens, such as `<eos>`."""
        near = self._added_tokens.finditer(text, max(at - self._longest_added, 0), at + self._longest_added)
        return any(word.start() < at < word.end() for word in near)

    def encode(self, text: str, *, continues: bool) -> list[int]:
        """Tokenise text, which `continues` earlier ids or else begins the conversation.

        It releases the GIL, so a long prompt does not stall other episodes.
        """
        # Some tokenizers put a space at the start of a text, which must not appear in mid-conversation.
        # So a continuation is tokenised after a special token, which is then dropped.
        anchor = self._anchor if continues else ""
        [encoding] = self.backend.encode_batch_fast([anchor + text], add_special_tokens=False)
        ids: list[int] = encoding.ids[1:] if anchor else encoding.ids
        if max(ids, default=0) >= self._vocab_size:  # an id outside the embedding would kill the server
            problem = f"the messages have token {max(ids)}, but the model has only {self._vocab_size} tokens"
            raise ApiError(400, "invalid_value", problem, "messages")
        return ids


class TokenReader:
    """Decodes a reply while it is sampled, up to a stop token or a stop string.

    `text` is what the agent gets. `pieces` says which tokens gave which characters, for the trie to match
    later requests against. Special tokens are in the text only with `show_special`, since tool calls may be
    written with them.
    """

    def __init__(self, codec: Codec, prompt: list[int], stop: Sequence[str], *, show_special: bool) -> None:
        self.text = ""
        self.pieces: list[TextPiece] = []  # unlike `text`, these include the stop token or stop string
        self.tokens = 0  # read so far
        self.stopped = False
        self.stop_string: str | None = None  # the one that it stopped at
        self._codec, self._stop, self._show_special = codec, stop, show_special
        # So many last characters may begin a stop string.
        self._undecided = max(map(len, stop), default=1) - 1
        self._stream = DecodeStream(prompt[-_CONTEXT_TOKENS:], skip_special_tokens=False)
        self._pending: list[int] = []  # tokens that make no whole character yet
        self._placed = 0  # tokens in `pieces`

    @property
    def settled(self) -> int:
        """How many characters of `text` are safe to stream: they cannot become part of a stop string."""
        return len(self.text) if self.stopped else max(len(self.text) - self._undecided, 0)

    def read(self, sampled: list[int]) -> None:
        """Decode the tokens that are new in `sampled`, which is the whole reply so far."""
        for token in sampled[self.tokens :]:
            if token in self._codec.stop_ids:
                self.finish()
            if self.stopped:
                return
            self.tokens += 1
            if token in self._codec.stop_ids:
                self._place(self._codec.backend.decode([token], skip_special_tokens=False))
                self.stopped = True
            elif self._show_special or token not in self._codec.special:
                self._pending.append(token)
                if text := self._step(token):
                    self._show(text)

    def finish(self) -> None:
        """Decode the tokens that are left over, such as those of a character that was never completed."""
        if self.tokens > self._placed:
            self._show(self._codec.backend.decode(self._pending, skip_special_tokens=False))

    def _step(self, token: int) -> str | None:
        """The characters that this token completes, if any."""
        try:
            text: str | None = self._stream.step(self._codec.backend, token)
        except Exception:
            # A stray byte has changed how earlier ones decode. `tokenizers` has no error type for that.
            self._stream = DecodeStream(skip_special_tokens=False)
            text = self._codec.backend.decode(self._pending, skip_special_tokens=False)
        return text

    def _show(self, text: str) -> None:
        """Append to `text`, and cut it at the first stop string."""
        self._place(text)
        start = max(len(self.text) - self._undecided, 0)
        self.text += text
        if found := [(at, stop) for stop in self._stop if (at := self.text.find(stop, start)) >= 0]:
            end, self.stop_string = min(found)
            self.text, self.stopped = self.text[:end], True

    def _place(self, text: str) -> None:
        """Record a piece: this text, and the tokens that have been read since the last piece."""
        self.pieces.append(TextPiece(self.tokens - self._placed, text))
        self._placed, self._pending = self.tokens, []
