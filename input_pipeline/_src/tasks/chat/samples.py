"""Made-up messages, with which we find out how a template writes a conversation."""

from ...base import Json
from .messages import Message

PROBE = "Probe7"  # stands for the part of a conversation that we look for
FUNCTION = "function3"
ARGUMENT = "Value6"
QUESTION = {"role": "user", "content": "Question1"}
ANSWER = {"role": "assistant", "content": "Answer2"}
RESULT = {"role": "tool", "name": FUNCTION, "tool_call_id": "call00004", "content": "Result5"}


def sample_call(name: str = FUNCTION, content: str = "") -> Message:
    """A reply with one call, which `RESULT` answers."""
    function = {"name": name, "arguments": {"key": ARGUMENT}}
    call = {"type": "function", "id": RESULT["tool_call_id"], "function": function}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


def sample_parameters(name: str = "key") -> Json:
    return {
        "type": "object",
        "properties": {name: {"type": "string", "description": "a"}},
        "required": [name],
    }


def sample_tools(name: str = FUNCTION) -> list[Json]:
    function = {"name": name, "description": "b", "parameters": sample_parameters()}
    return [{"type": "function", "function": function}]
