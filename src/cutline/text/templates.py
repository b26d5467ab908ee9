"""Text templates with named fields, such as "{Title}: {caption}"."""

import re
from collections.abc import Callable

# str.format is unsuitable: it allows attribute access, and rejects a prompt that contains JSON.
_FIELD = re.compile(r'\{\{|\}\}|\{([^{}"\n]+)\}')
_SEPARATORS = r"[\s,;:|/\u2013\u2014-]*"
_PLACEHOLDER = "\0"
# An empty field is removed with its brackets, or else with the following separator, or the preceding one at the end.
_EMPTY_FIELD = re.compile(
    rf"^{_PLACEHOLDER}\.\s+|\s*[(\[]{_PLACEHOLDER}[)\]]|(?:{_SEPARATORS}{_PLACEHOLDER})+(?=[.!?)\]]|\s*$)|{_PLACEHOLDER}{_SEPARATORS}"
)


def get_field_names(template: str) -> list[str]:
    return [name for name in _FIELD.findall(template) if name]


def render_template(template: str, get_value: Callable[[str], str]) -> str:
    """Substitute each field. Whitespace in a value is collapsed, and a value is never parsed as a template."""

    def replace_field(match: re.Match[str]) -> str:
        return (
            match[0][0]
            if match[1] is None
            else " ".join(get_value(match[1]).replace(_PLACEHOLDER, "").split()) or _PLACEHOLDER
        )

    return _EMPTY_FIELD.sub("", _FIELD.sub(replace_field, template)).strip()
