"""Notes what a migration needs to know of the tokenizer, since only the readers load it."""

from ..state import TokenizerFacts
from ..tasks import Task

_MOST_SPECIAL_TOKENS = 512


def tokenizer_facts(tasks: list[Task]) -> TokenizerFacts | None:
    """All the sources share one tokenizer, and those with chats share its templates."""
    tokenizing = [task for task in tasks if task.inputs.tokenizes]
    if not tokenizing:
        return None
    loader = tokenizing[0].inputs.tokenizer
    reference = loader.reference
    encoded = reference.encode(reference.specials[:_MOST_SPECIAL_TOKENS])
    templates = [task.template_texts for task in tokenizing if any(task.template_texts.values())]
    templates.append(Task.template_texts)  # for a run without chats
    return TokenizerFacts(
        model=loader.files.fingerprint,
        bos=reference.bos,
        eos=reference.eos,
        special_ids=[int(ids[0]) for ids in encoded if len(ids) == 1],
        templates=dict(templates[0]),
    )
