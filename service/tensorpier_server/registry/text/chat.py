"""Checks a chat in OpenAI's form, and renders it with a model's template as transformers does."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.exceptions
import jinja2.ext
import jinja2.meta
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import jinja2.utils
import msgspec

from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.registry.text.control_tokens import ControlTokens

MAX_MESSAGES = 4096
_LONGEST_REASON = 300
_FIXED = {"tools": None, "documents": None, "add_generation_prompt": True}


class _Part(msgspec.Struct):
    type: str
    text: str | None = None


class _Message(msgspec.Struct):
    """Clients send back the whole of an earlier answer, so fields that are not named here are ignored."""

    role: str
    content: str | list[_Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    thinking: Any = None  # these two are its older names, which some clients use for other things
    reasoning: Any = None
    tool_calls: list[msgspec.Raw] | None = None
    function_call: dict[str, msgspec.Raw] | None = None
    audio: dict[str, msgspec.Raw] | None = None
    images: list[msgspec.Raw] | None = None  # as Ollama takes them


class _GenerationTag(jinja2.ext.Extension):
    """Templates mark the assistant's text with it, for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Namespace(jinja2.utils.Namespace):
    """Python and Jinja call attributes such as `__html__` without asking the sandbox, so a template may set none."""

    def __init__(self, /, *arguments: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*arguments, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.exceptions.SecurityError(f"a namespace may not have the attribute {name}")
        super().__setitem__(name, value)


class _Dict:
    """Stands for the class `dict`, whose unbound methods would change what the sandbox keeps immutable."""

    def __call__(self, /, *arguments: Any, **named: Any) -> dict[Any, Any]:
        return dict(*arguments, **named)

    def fromkeys(self, keys: Any, value: Any = None) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)


class ChatTemplate:
    """A model's Jinja template, in a sandbox."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], control_tokens: ControlTokens | None) -> None:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"dict": _Dict(), "namespace": _Namespace}
        names = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self._template = environment.from_string(source, names | dict(special_tokens))
            read = jinja2.meta.find_undeclared_variables(environment.parse(source))
        except jinja2.TemplateError as failure:
            raise Cause.BAD_REQUEST.error(f"its chat template is malformed: {failure}") from None
        self._options = read - {"messages", *_FIXED, *names, *special_tokens}
        self._system_role = "developer" if "developer" in source else "system"
        self._control_tokens = control_tokens

    def render(self, chat: bytes, options: Mapping[str, object]) -> str:
        """The prompt for the assistant's next message. `options` are variables of the template."""
        if unread := options.keys() - self._options:
            raise Cause.BAD_REQUEST.error(
                f"chat_template_kwargs has {quoted(min(unread))}, which is not an option of the model's chat template"
            )
        try:
            messages = msgspec.json.decode(chat, type=list[_Message])
        except (msgspec.DecodeError, ValueError, RecursionError) as failure:
            raise Cause.BAD_REQUEST.error(f"messages is malformed: {failure}") from None
        if not 0 < len(messages) <= MAX_MESSAGES:
            raise Cause.BAD_REQUEST.error(f"messages must have from 1 to {MAX_MESSAGES}, but has {len(messages)}")
        plain = [self._plain(message, f"messages[{at}]") for at, message in enumerate(messages)]
        try:
            return self._template.render(messages=list(map(self._marked, plain)), **_FIXED, **self._marked(options))
        except Exception as failure:  # a template is a program, and may fail in any way on what it does not expect
            reason = quoted(str(failure), _LONGEST_REASON)
            raise Cause.BAD_REQUEST.error(f"the model's chat template refuses these messages: {reason}") from None

    def _plain(self, message: _Message, label: str) -> dict[str, str]:
        for field in ("tool_calls", "function_call", "audio", "images"):
            if getattr(message, field):
                raise Cause.BAD_REQUEST.error(f"{label} has {field}, which is not supported")
        role = self._system_role if message.role == "developer" else message.role
        if role not in ("system", "developer", "user", "assistant"):
            raise Cause.BAD_REQUEST.error(
                f"{label} has the role {quoted(role)}, which is not supported; give system, user or assistant"
            )
        if (content := message.content) is None:
            raise Cause.BAD_REQUEST.error(f"{label} has no content")
        if isinstance(content, list):
            if other := next((part for part in content if part.type != "text"), None):
                raise Cause.BAD_REQUEST.error(
                    f"{label} has a part of type {quoted(other.type)}; only text is supported"
                )
            if any(part.text is None for part in content):
                raise Cause.BAD_REQUEST.error(f"{label} has a part of type 'text' without the field 'text'")
            content = "\n".join(part.text or "" for part in content)
        plain = {"role": role, "content": content} | ({"name": message.name} if message.name else {})
        for reasoning in (message.reasoning_content, message.thinking, message.reasoning):
            if isinstance(reasoning, str):
                return plain | {"reasoning_content": reasoning, "thinking": reasoning}
        return plain

    def _marked(self, given: Mapping[str, object]) -> Mapping[str, object]:
        if (tokens := self._control_tokens) is None:
            return given
        return {name: tokens.mark(value) if isinstance(value, str) else value for name, value in given.items()}


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)
