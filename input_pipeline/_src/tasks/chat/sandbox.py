"""Compiles a chat template as `transformers` does, with a limit on the work of one rendering.

It builds on Jinja's sandbox. Most overrides are short cuts for speed, past checks that plain
dicts, lists and strings cannot fail. The others count the work.
"""

import datetime
import functools
import json
import threading
import types
from collections.abc import Callable, Mapping, Sized
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.runtime
import jinja2.sandbox
import jinja2.utils
from jinja2 import nodes

from ...base import ConfigError, Json

MOST_STEPS = 1_000_000  # turns of loops, beyond what the length of the conversation explains
_MOST_PRODUCT = 1 << 24  # items in a repeated string or list, and bits in a power
_DICT_ATTRIBUTES = frozenset(dir(dict))
_PLAIN_TYPES = (str, dict, jinja2.runtime.LoopContext, jinja2.utils.Namespace)
_USUAL_ENCODER = json.JSONEncoder(ensure_ascii=False)
# The real date would change the batches from one day to the next.
_TODAY = datetime.datetime(2024, 7, 26)


class _Generation(jinja2.ext.Extension):
    """Lets `{% generation %}` through. Replies are found in a way that does not need it."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Json, ensure_ascii: bool = False, **options: Any) -> str:
    if not ensure_ascii and not options:
        return _USUAL_ENCODER.encode(value)  # `json.dumps` would make an encoder for each call.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def __init__(self, name: str) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
        )
        self.filters |= {"tojson": _to_json, "counted": self._counted}
        self.globals |= {"raise_exception": _refuse, "strftime_now": _TODAY.strftime}  # type: ignore[dict-item]
        self.name = name
        self.budget = threading.local()
        self._is_safe: dict[tuple[type, str], bool] = {}
        self._plain_attributes: set[tuple[type, str]] = set()  # those that need no further check

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Takes two short cuts, which give what Jinja's own method gives."""
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            # Jinja would first raise and catch an `AttributeError` for every `message.role`.
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if (kind, attribute) in self._plain_attributes:
            try:
                return getattr(obj, attribute)
            except AttributeError:
                pass
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """The answer depends only on the type, and working it out takes half of a rendering."""
        key = (type(obj), attr)
        if key not in self._is_safe:
            self._is_safe[key] = super().is_safe_attribute(obj, attr, value)
            # The sandbox puts its own function in the place of `str.format`.
            if self._is_safe[key] and type(obj) in _PLAIN_TYPES and not attr.startswith("format"):
                self._plain_attributes.add(key)
        return self._is_safe[key]

    def _spend(self, steps: float) -> None:
        self.budget.steps -= steps
        if self.budget.steps < 0:
            raise ConfigError(
                f"{self.name} does not finish within {MOST_STEPS:,} steps. Mend its loops."
            )

    @jinja2.pass_context  # so that the compiler does not call it for constants
    def _counted(self, context: jinja2.runtime.Context, items: Any) -> Any:
        items = items if isinstance(items, Sized) else list(items)
        self._spend(len(items))
        return items

    def call(
        self, context: jinja2.runtime.Context, function: Any, /, *arguments: Any, **keywords: Any
    ) -> Any:
        self._spend(10)  # A call takes about as long as ten turns of a loop.
        if type(function) is types.BuiltinMethodType and type(function.__self__) in (str, dict):
            # Such a method has passed `getattr`, and wants nothing of Jinja's context.
            keywords.pop("_loop_vars", None)
            keywords.pop("_block_vars", None)
            return function(*arguments, **keywords)
        return super().call(context, function, *arguments, **keywords)

    def call_binop(
        self, context: jinja2.runtime.Context, operator: str, left: Any, right: Any
    ) -> Any:
        """Charges for the size of a repetition or a power, before it is computed."""
        size = 0
        if isinstance(left, Sized) and isinstance(right, int):
            size = len(left) * right
        elif isinstance(right, Sized) and isinstance(left, int):
            size = len(right) * left
        elif operator == "**" and isinstance(right, int):
            size = int(left).bit_length() * right
        if size > 0:
            self._spend(size * MOST_STEPS / _MOST_PRODUCT)
        return super().call_binop(context, operator, left, right)


@functools.lru_cache(maxsize=4)
def _compiled(source: str, name: str) -> tuple[_Sandbox, jinja2.Template]:
    sandbox = _Sandbox(name)
    tree = sandbox.parse(source)
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = nodes.Filter(loop.iter, "counted", [], [], None, None, lineno=loop.lineno)
    template = sandbox.from_string(tree.set_environment(sandbox))  # type: ignore[arg-type]
    # Each rendering copies them, which is slow for a `ChainMap`.
    template.globals = dict(template.globals)
    return sandbox, template


def compile_template(
    source: str, name: str, settings: dict[str, Json], arguments: Mapping[str, Json]
) -> Callable[..., str]:
    """A function from messages, tools and whether to add the generation prompt, to text."""
    sandbox, template = _compiled(source, name)
    tokens = {
        key: value
        for key, value in settings.items()
        if key.endswith("_token") and isinstance(value, str)
    }
    variables = {**tokens, "documents": None, **arguments}

    def render(
        messages: list[dict[str, Json]],
        tools: Json = None,
        prompt: bool = False,
        overrides: Mapping[str, Json] | None = None,
    ) -> str:
        # Some templates look at every message for each message.
        sandbox.budget.steps = MOST_STEPS + 1000 * len(messages) + 50 * len(messages) ** 2
        given = {**variables, **overrides} if overrides else variables
        return template.render(given, messages=messages, tools=tools, add_generation_prompt=prompt)

    return render
