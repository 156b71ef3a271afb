"""Takes from a conversation the parts at which some templates raise an error."""

from collections.abc import Callable

from .conversations import Conversation
from .messages import REASONING, SYSTEM_ROLES

Removal = Callable[[Conversation], Conversation]


def _without_reasoning(conversation: Conversation) -> Conversation:
    messages = [
        {key: value for key, value in each.items() if key != REASONING}
        for each in conversation.messages
    ]
    return conversation._replace(messages=messages)


def _without_later_system_messages(conversation: Conversation) -> Conversation:
    return _without_system_messages(conversation, first=1)


def _without_system_messages(conversation: Conversation, first: int = 0) -> Conversation:
    """Removes those from the index `first` on."""
    messages = conversation.messages
    kept = [
        index
        for index, message in enumerate(messages)
        if index < first or message["role"] not in SYSTEM_ROLES
    ]
    context = [at for at, index in enumerate(kept) if index in conversation.context]
    return conversation._replace(
        messages=[messages[index] for index in kept],
        context=range(context[0], context[-1] + 1) if context else range(0),
    )


def _without_both(conversation: Conversation) -> Conversation:
    return _without_reasoning(_without_system_messages(conversation))


REMOVALS: tuple[tuple[tuple[str, ...], Removal], ...] = (
    (("system",), _without_later_system_messages),
    (("system",), _without_system_messages),
    (("reasoning",), _without_reasoning),
    (("reasoning", "system"), _without_both),
)
"""From the least to the most that is removed, each with the names that `chat_ignore` must have."""
