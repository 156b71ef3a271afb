"""What a migration may know of the run that the state is given to."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ...base import order


class TokenizerFacts(NamedTuple):
    """What the fingerprint of a tokenizer is made from."""

    model: str  # a fingerprint of its file
    bos: int | None
    eos: int | None
    special_ids: Sequence[int]
    templates: Mapping[str, str]  # as in `Task.template_texts`

    def fingerprint(self, templates: Sequence[str]) -> str:
        """Returns what a state notes for this tokenizer with these chat templates."""
        return order.fingerprint(self.model, self.bos, self.eos, *templates)

    def with_other_special_ids(self) -> Iterator["TokenizerFacts"]:
        """Yields each way in which it may have looked before its BOS or its EOS was corrected."""
        for known_bos, known_eos in ((self.bos, self.eos), (None, None)):
            for id in (self.bos, self.eos, None, *self.special_ids):
                yield self._replace(bos=known_bos, eos=id)
                yield self._replace(bos=id, eos=known_eos)


class Present(NamedTuple):
    """Facts of the present config that an older state did not note."""

    tokenizer: TokenizerFacts | None = None  # None if no source is tokenized
    tokenizer_revision: str = ""
    columns: Sequence[Sequence[str]] = ()  # of each source
