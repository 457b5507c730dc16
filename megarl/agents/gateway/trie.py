"""An episode's tokens, as a trie of turns.

An agent sends its whole conversation as text with every request. Tokenising that anew need not give the ids
that were sampled: the policy may have written `he` `llo` where the tokenizer gives `hello`. So
`TurnTrie.recall` finds how much of the text earlier turns have ids for, and only the rest is tokenised.

A turn's parent is the last turn that its request repeats *whole*. Take three requests, with what is sampled
in brackets:

    A   Q1 [he llo <eos>]
    B   Q1  he llo <eos>  Q2 [yes <eos>]     repeats all of A
    C   Q1  he            Q3 [no <eos>]      the agent cut A's reply short

    root -+- A: Q1 [he llo <eos>] --- B: Q2 [yes <eos>]
          `- C: Q1 he Q3 [no <eos>]

C is a fork. It reuses the ids of `Q1 he`, but as context with no loss. Each leaf trains as one sequence, here
A + B and C. A turn that lies on the way to several leaves carries loss only in the first.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from megarl.inference.generation import Generation
from megarl.per_token import PerToken, place
from megarl.records import Trajectory


class TextPiece(NamedTuple):
    """The shortest run of sampled tokens that decodes to whole characters: its length, and its text."""

    tokens: int
    text: str


@dataclass(frozen=True, eq=False)
class Turn:
    """A node of the trie: the given tokens that a request adds to its parent's, and then the sampled ones."""

    parent: "Turn | None"
    end: int  # the number of tokens from the root to the end of this turn
    given_text: str  # the text of the given tokens
    pieces: tuple[TextPiece, ...]  # the text of the sampled tokens
    tokens: np.ndarray  # [given + sampled]
    logprobs: np.ndarray  # [sampled]
    versions: np.ndarray  # [sampled], policy versions
    # [rows, MoE layers, top-k], from the parent's last token to this turn's last but one. A token is routed
    # only when it is an input, which a turn's last token first is in the next turn.
    routes: np.ndarray | None
    values: PerToken  # [sampled]

    def path(self) -> list["Turn"]:
        """The turns from the root down to this one."""
        turns = [self]
        while parent := turns[-1].parent:
            turns.append(parent)
        return turns[::-1]


@dataclass(frozen=True)
class Recalled:
    """A match of a request's text against the trie: the ids that are known for its beginning."""

    parent: Turn | None = None  # the last turn that matches whole
    parent_characters: int = 0  # the length of the text that matches up to the end of `parent`
    further: tuple[int, ...] = ()  # the leading ids of a child of `parent` that matches only in part
    characters: int = 0  # the length of all the text that matches, with that of `further`

    @property
    def ids(self) -> list[int]:
        path = self.parent.path() if self.parent else []
        return [token for turn in path for token in turn.tokens.tolist()] + list(self.further)


class TurnTrie:
    """The finished turns of one episode, each stored below the turn that it continues."""

    def __init__(self) -> None:
        self.turns: list[Turn] = []
        self._children: defaultdict[Turn | None, list[Turn]] = defaultdict(list)

    def recall(self, text: str, splits_added_token: Callable[[str, int], bool]) -> Recalled:
        """Find the longest beginning of `text` that earlier turns have ids for.

        Among equally long matches, one of whole turns wins. `splits_added_token(text, position)` says where a
        match must not end.
        """
        return max(
            self._matches(text, splits_added_token), key=lambda match: (match.characters, not match.further)
        )

    def is_leaf(self, turn: Turn | None) -> bool:
        return turn is not None and not self._children[turn]

    def add(self, recalled: Recalled, text: str, generation: Generation, pieces: Sequence[TextPiece]) -> None:
        """Store a finished turn. `text` is its request's, and `recalled` is what `recall` found for that."""
        parent, ids = recalled.parent, generation.prompt + generation.tokens
        turn = Turn(
            parent=parent,
            end=len(ids),
            given_text=text[recalled.parent_characters :],
            pieces=tuple(pieces),
            tokens=_frozen(np.array(ids[parent.end if parent else 0 :], np.int32)),
            logprobs=_frozen(np.array(generation.logprobs, np.float32)),
            versions=_frozen(np.array(generation.versions, np.int32)),
            routes=_frozen(np.concatenate(generation.routes)) if generation.routes else None,
            values=generation.values,
        )
        self.turns.append(turn)
        self._children[parent].append(turn)

    def sequences(self, truncated: bool) -> list[Trajectory]:
        """One training sequence for each leaf, with no text or reward yet.

        A turn that several sequences share carries loss in the first alone, so no token is trained twice.
        """
        trained: set[Turn] = set()
        sequences = []
        for branch, leaf in enumerate(filter(self.is_leaf, self.turns)):
            path = leaf.path()
            mask = np.zeros(leaf.end, np.bool_)
            logprobs, versions = np.zeros(leaf.end, np.float32), np.zeros(leaf.end, np.int32)
            runs = []
            for turn in (turn for turn in path if turn not in trained):
                span = slice(turn.end - len(turn.logprobs), turn.end)
                mask[span], logprobs[span], versions[span] = True, turn.logprobs, turn.versions
                runs.append((span.start, span.stop, turn.values))
            trained.update(path)
            routes = [turn.routes for turn in path if turn.routes is not None]
            sequences.append(
                Trajectory(
                    tokens=np.concatenate([turn.tokens for turn in path]),
                    loss_mask=mask,
                    logprobs=logprobs,
                    versions=versions,
                    routes=np.concatenate(routes) if routes else None,
                    text="",
                    truncated=truncated,
                    reward=0.0,
                    branch=branch,
                    values=place(leaf.end, runs),
                )
            )
        return sequences

    def _matches(self, text: str, splits_added_token: Callable[[str, int], bool]) -> Iterator[Recalled]:
        """Yield every match of the text's beginning, by a depth-first walk from the root.

        A turn's given text must match in full, and its reply then matches piece by piece. If all of the reply
        does, the walk goes on to the turn's children. Otherwise the match ends inside the turn. For a turn
        that was given `Q:` and sampled `he` `llo` `<eos>`:

            Q:hello<eos>more    the whole turn matches, and its children are tried on `more`
            Q:help              `further` is the ids of `Q:` and `he`
            Q:                  a retry: `further` is the ids of `Q:`
            R:hello             no match

        A match backs out of an added token. If a reply stopped at the stop string `<`, and the template puts
        `<eos>` in that place, the sampled `<` must not be taken for the start of `<eos>`.
        """
        waiting = [Recalled()]
        while waiting:
            yield (known := waiting.pop())
            for turn in self._children[known.parent]:
                if not text.startswith(turn.given_text, known.characters):
                    continue
                at = known.characters + len(turn.given_text)  # characters of `text` that match
                taken = len(turn.tokens) - len(turn.logprobs)  # tokens of `turn` that match
                before = []  # both, as they were before each piece
                # A retry ends with the given text. It takes no piece, not even an empty one that would match.
                is_retry = at >= len(text)
                for piece in () if is_retry else turn.pieces:
                    if not text.startswith(piece.text, at):
                        break
                    before.append((at, taken))
                    at, taken = at + len(piece.text), taken + piece.tokens
                while before and splits_added_token(text, at):
                    at, taken = before.pop()
                if taken == len(turn.tokens):
                    waiting.append(Recalled(turn, at, (), at))
                else:
                    yield Recalled(known.parent, known.characters, tuple(turn.tokens[:taken].tolist()), at)


def _frozen(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array
