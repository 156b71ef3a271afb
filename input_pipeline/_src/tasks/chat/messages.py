"""Brings messages and tools to one form, however they were stored.

In that form a message is a dict with these keys, beside any others that it was stored with:

    role               such as "system", "user", "assistant" or "tool"
    content            text, or a list of parts of the type "text"; a tool's result may be any JSON
    reasoning_content  text, if the assistant reasons
    tool_calls         a list that is not empty, with arguments as objects wherever they are JSON

A value that has the wrong structure raises one of `MALFORMED`. The caller knows its column.
"""

import json
from collections.abc import Callable, Mapping, Sized

from ...base import Json
from ...rows import BadRecordError, MismatchError

Message = dict[str, Json]

MALFORMED = (ValueError, TypeError, KeyError, AttributeError, RecursionError)
REASONING = "reasoning_content"
REASONING_KEYS = (REASONING, "thinking", "reasoning")
SYSTEM_ROLES = ("system", "developer")
RESULT_ROLES = ("tool",)
KNOWN_ROLES = ("user", "assistant", "environment", *SYSTEM_ROLES, *RESULT_ROLES)

# For each key by which a message can ask for no loss, the value that does so.
_NO_LOSS = {
    "weight": 0,
    "loss_weight": 0,
    "loss": False,
    "train": False,
    "training": False,
    "masked": True,
}
_CALL_KEYS = ("tool_calls", "function_call", "function_calls")
_ARGUMENT_KEYS = ("arguments", "args", "input", "parameters")
_CALL_LABELS = ("name", "type", "id", "call_id", "tool_call_id", "index", "status", "cache_control")
_RESULT_KEYS = ("content", "value", "output", "result")
_PLAIN_ROLES = ("user", "assistant", "system", "tool")
_CALL = "tool_call"  # the role of a message that holds nothing but calls
_ROLE_ALIASES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "chatbot": "assistant",
    "ai": "assistant",
    "ipython": "tool",
    "function_call": _CALL,
    "function": "tool",
    "function_response": "tool",
    "observation": "tool",
    "tool_response": "tool",
}
_ROLES = {role: role for role in (*KNOWN_ROLES, _CALL)} | _ROLE_ALIASES  # by spelling in lower case
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning")
_CALL_PARTS = ("tool_use", "tool_call", "function_call")
_MEDIA_PARTS = ("image", "audio", "video", "file", "input_image", "input_audio", "input_file")


def messages_of(stored: Json, has_added_nulls: bool = False) -> list[Message]:
    """The messages in a column's value.

    `has_added_nulls` says that the format gives each nested object the keys of all the others.

    >>> messages_of([{"from": "human", "value": "Hi"}])
    [{'role': 'user', 'content': 'Hi'}]
    """
    messages: list[Message] = []
    for item in _stored_messages(stored):
        if _is_plain(item):
            messages.append(dict(item))
            continue
        if has_added_nulls:
            item = without_nulls(item)
        message = _with_role_and_content(item)
        if message["role"] == _CALL:
            _append_calls(messages, _calls_as_reply(message))
        elif message["role"] in RESULT_ROLES:
            messages.append(_tidy_result(message))
        else:
            messages.extend(_tidy(message))
    return messages


def tools_of(stored: Json, has_added_nulls: bool = False) -> list[Json] | None:
    """The tools in a column's value. An empty list is None, as some templates tell them apart."""
    if stored is None:
        return None
    if isinstance(stored, str | bytes) and stored.strip() in ("", "null", b"", b"null"):
        return None
    if has_added_nulls:
        stored = without_nulls(stored)
    return objects_of(stored) or None


def objects_of(stored: Json) -> list[Json]:
    """A list of objects, which may be stored as one JSON text, or as one for each object."""
    stored = _loaded(stored)
    if isinstance(stored, dict):
        return [stored]
    return [item if isinstance(item, dict) else _loaded(item) for item in stored]


def is_message(value: Json) -> bool:
    """Whether a value has the keys of a message, in any of the stored shapes."""
    if not isinstance(value, dict):
        return False
    if "role" in value:
        return any(key in value for key in ("content", "refusal", *_CALL_KEYS))
    return "from" in value and "value" in value


def is_text_parts(content: Json) -> bool:
    """Whether content is a list of text parts. A tool's result may be any other list."""
    if not isinstance(content, list):
        return False
    return all(
        isinstance(part, dict) and part.get("type") == "text" and "text" in part for part in content
    )


def is_blank(value: Json) -> bool:
    """Whether an optional column holds nothing."""
    if value is None:
        return True
    if isinstance(value, str | bytes):
        return not value.strip()
    return isinstance(value, Sized) and len(value) == 0


def texts_in(value: Json) -> list[str]:
    """Lists the texts that are not blank in a value, however deep they lie."""
    if is_blank(value):
        return []
    if isinstance(value, bytes):
        return [value.decode(errors="replace")]
    if isinstance(value, str):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [text for item in value for text in texts_in(item)]
    return []


def carries_loss(message: Message) -> bool:
    """Whether a message may be learnt, by its own keys such as `weight` or `masked`."""
    if len(message) == 2:  # It has only a role and content.
        return True
    for key, no_loss in _NO_LOSS.items():
        if key not in message:
            continue
        if message[key] not in (0, 1):
            raise MismatchError(
                f"has a message with the {key} {message[key]!r}, but only 0 and 1 are supported. "
                "Change it with formatting_func_path"
            )
        if message[key] == no_loss:
            return False
    return True


def function_of(entry: Json) -> Json:
    """The object with the name of a call or a tool, which may or may not lie under "function"."""
    function = entry.get("function")
    return function if isinstance(function, dict) else entry


def with_field(entry: Json, key: str, change: Callable[[Json], Json]) -> Json:
    """A call or a tool, with one field of its function changed."""
    if isinstance(entry.get("function"), dict):
        return entry | {"function": with_field(entry["function"], key, change)}
    if key not in entry:
        return entry
    return entry | {key: change(entry[key])}


def without_nulls(value: Json) -> Json:
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return value


def _loaded(value: Json) -> Json:
    return json.loads(value) if isinstance(value, str | bytes) else value


def _stored_messages(stored: Json) -> list[Json]:
    """One object for each message. `datasets` may store them as one object of lists."""
    stored = _loaded(stored)
    if isinstance(stored, dict) and isinstance(stored.get("role", stored.get("from")), list):
        columns = {key: values for key, values in stored.items() if values is not None}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return objects_of(stored)


def _is_plain(stored: Json) -> bool:
    """Whether a message is in the one form already, as most are."""
    return (
        len(stored) == 2
        and type(stored.get("content")) is str
        and stored.get("role") in _PLAIN_ROLES
    )


def _with_role_and_content(stored: Json) -> Message:
    message = {key: value for key, value in stored.items() if value is not None}
    if "role" not in message:
        speaker = message.pop("from")
        if str(speaker).lower() not in _ROLES:
            raise BadRecordError(
                f"has the unknown speaker {speaker!r}. The known ones are {', '.join(_ROLES)}"
            )
        message["role"] = speaker
        if "value" in message:
            message["content"] = message.pop("value")
    if not isinstance(message["role"], str):
        raise TypeError("A role is text.")
    message["role"] = _ROLES.get(message["role"].lower(), message["role"])
    if message.get("refusal") and is_blank(message.get("content")):
        message["content"] = message.pop("refusal")
    if "content" not in message:
        if not any(key in message for key in _CALL_KEYS):
            raise KeyError("content")
        message["content"] = ""
    return message


def _tidy(message: Message) -> list[Message]:
    """The message in the one form, after any results of tools that were among its parts."""
    thoughts = []
    for key in REASONING_KEYS:
        if message.get(key):
            thoughts.append(_text_of(message.pop(key)))
    calls = list(map(_with_usual_arguments, objects_of(message.pop("tool_calls", None) or [])))
    if "function_call" in message:
        calls.extend(map(_call_of, objects_of(message.pop("function_call") or [])))

    results = []
    if isinstance(message["content"], int | float):
        message["content"] = json.dumps(message["content"])
    elif not isinstance(message["content"], str):
        texts = []
        for part in _parts_of(message["content"]):
            kind = part.get("type", "text")
            if kind in _TEXT_PARTS:
                texts.append(_text_part(part))
            elif kind in _REASONING_PARTS:
                thoughts.append(_text_of(part))
            elif kind in _CALL_PARTS:
                calls.extend(_calls_in_part(part))
            elif kind == "tool_result":
                results.append(_result_in_part(part))
            else:
                raise _unknown_part(kind)
        message["content"] = texts or ""

    if any(thoughts):
        message[REASONING] = "\n\n".join(dict.fromkeys(filter(None, thoughts)))
    if calls:
        message["tool_calls"] = [with_field(call, "arguments", _object_if_json) for call in calls]
    if results and not (message["content"] or thoughts or calls):
        return results
    return [*results, message]


def _parts_of(content: Json) -> list[Json]:
    if isinstance(content, dict):
        return [content]
    if not isinstance(content, list):
        raise TypeError("Content is text or a list of parts.")
    return [{"text": part} if isinstance(part, str) else part for part in content]


def _text_of(value: Json) -> str:
    """The text in a string, a part or a list of parts."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "".join(map(_text_of, value))
    for key in ("text", "value", "thinking", "reasoning", "refusal", "content"):
        if value.get(key) is not None:
            return _text_of(value[key])
    raise MismatchError(
        f"has a part with the keys {', '.join(value)} in a message, but with no text"
    )


def _text_part(part: Json) -> Json:
    return {"type": "text", "text": _text_of(part)}


def _unknown_part(kind: Json) -> MismatchError:
    return MismatchError(
        f"has a part of the type {kind!r} in a message, but only text, reasoning, calls and "
        "results are read. Change or remove it with formatting_func_path"
    )


def _tidy_result(message: Message) -> Message:
    """A tool's result may be any JSON, so only the types that we know make a list one of parts."""
    if not isinstance(message["content"], list):
        return message
    if not message["content"]:  # An empty list is a result, such as a search with no hits.
        return message | {"content": "[]"}
    kinds = [str(item.get("type")) if isinstance(item, dict) else "" for item in message["content"]]
    for kind in kinds:
        if kind.removesuffix("_url") in _MEDIA_PARTS:
            raise _unknown_part(kind)
    if all(kind in _TEXT_PARTS for kind in kinds):
        message["content"] = [_text_part(part) for part in message["content"]]
    return message


def _result_in_part(part: Json) -> Message:
    content = next((part[key] for key in _RESULT_KEYS if part.get(key) is not None), "")
    if isinstance(content, list) and not content:  # Within a part, that means no text.
        content = ""
    result = {"role": "tool", "content": content}
    if part.get("tool_use_id"):
        result["tool_call_id"] = part["tool_use_id"]
    return _tidy_result(result)


def _call_of(stored: Json) -> Json:
    """A call in OpenAI's form, from an object with a name and arguments."""
    function = function_of(stored)
    arguments = _arguments_of(function)
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    if stored.get("id"):
        call["id"] = stored["id"]
    return call


def _arguments_of(function: Json) -> Json:
    """Finds a call's arguments. One that seems to hold them under another key is refused."""
    for key in _ARGUMENT_KEYS:
        if function.get(key) is not None:
            return function[key]
    unread = [key for key in function if key not in _CALL_LABELS and not is_blank(function[key])]
    if unread and "name" in function:
        raise MismatchError(
            f"has a tool call with {', '.join(map(repr, unread))}, but with no 'arguments'. "
            "Move them there with formatting_func_path"
        )
    return {}


def _with_usual_arguments(call: Json) -> Json:
    """Moves the arguments of an entry of `tool_calls` to "arguments", where templates look."""
    function = function_of(call)
    if function.get("arguments") is not None:
        return call
    arguments = _arguments_of(function)  # This raises if they lie under an unknown key.
    takes_none = all(function.get(key) is None for key in _ARGUMENT_KEYS)
    if takes_none:
        return call
    renamed = {key: value for key, value in function.items() if key not in _ARGUMENT_KEYS}
    renamed["arguments"] = arguments
    if function is call:
        return renamed
    return call | {"function": renamed}


def _calls_in_part(part: Json) -> list[Json]:
    if function_of(part).get("name"):
        return [_call_of(part)]
    return [_call_of(function) for function in objects_of(part.get("value") or part[part["type"]])]


def _calls_as_reply(message: Message) -> Message:
    """Makes a reply of a message whose content is calls, which may come after its reasoning."""
    content = message["content"]
    if isinstance(content, str) and content.lstrip().startswith("<think>"):
        thought, _, content = content.partition("</think>")
        message[REASONING] = thought.replace("<think>", "", 1).strip()
    try:
        calls = [_call_of(function) for function in objects_of(content)]
    except MALFORMED:
        raise BadRecordError("has a tool call that is not JSON with a name and arguments") from None
    [reply] = _tidy(message | {"role": "assistant", "content": "", "tool_calls": calls})
    return reply


def _append_calls(messages: list[Message], reply: Message) -> None:
    """Calls belong to the assistant's message just before them, if there is one."""
    continues = bool(messages) and messages[-1]["role"] == "assistant" and REASONING not in reply
    if continues and carries_loss(messages[-1]) == carries_loss(reply):
        messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", []), *reply["tool_calls"]]
    else:
        messages.append(reply)


def _object_if_json(arguments: Json) -> Json:
    if not isinstance(arguments, str):
        return arguments
    try:
        parsed = json.loads(arguments)
    except ValueError:
        return arguments
    return parsed if isinstance(parsed, dict) else arguments
