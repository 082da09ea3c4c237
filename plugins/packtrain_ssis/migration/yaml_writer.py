"""Serializes raw settings as readable YAML."""

import re
from typing import Any

import yaml

_LINE_WIDTH = 100
_BLOCK_SAFE_TEXT = re.compile(r"(?!\s*\t)[\t\n\x20-\x7e\xa0-\u2027\u202a-\ud7ff]*")
_NUMBER_LIKE = re.compile(r"[-+.]?\d[\d.eE+-]*")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def choose_scalar_style(self) -> str:
        """Allow block style with tabs or trailing spaces, which SQL has and PyYAML rejects."""
        event = self.event
        assert isinstance(event, yaml.ScalarEvent)
        if event.style == "|" and not self.flow_level and not self.simple_key_context:
            return "|"
        return str(super().choose_scalar_style())

    def represent_text(self, text: str) -> yaml.Node:
        style = "'" if _NUMBER_LIKE.fullmatch(text) else None
        if "\n" in text:
            style = "|" if text.strip() and _BLOCK_SAFE_TEXT.fullmatch(text) else '"'
        elif re.search("[\x85\u2028\u2029]", text):
            style = '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    def represent_dictionary(self, mapping: dict[str, Any]) -> yaml.Node:
        return self.represent_mapping(
            "tag:yaml.org,2002:map", mapping.items(), _fits_flow_style(mapping)
        )

    def represent_items(self, items: list[Any]) -> yaml.Node:
        return self.represent_sequence("tag:yaml.org,2002:seq", items, _fits_flow_style(items))


def _fits_flow_style(value: Any) -> bool:
    """Return whether the collection `value` is flat and short enough for one line."""
    items = value.values() if isinstance(value, dict) else value
    if any(isinstance(item, dict | list) and item for item in items):
        return False
    text = repr(value)
    return len(text) < _LINE_WIDTH - 30 and "\\n" not in text


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(dict, _Dumper.represent_dictionary)
_Dumper.add_multi_representer(dict, _Dumper.represent_dictionary)
_Dumper.add_representer(list, _Dumper.represent_items)


def dump_yaml(raw_settings: dict[str, Any]) -> str:
    """Return `raw_settings` as a YAML document, with its keys in their original order."""
    documents = (
        yaml.dump({key: value}, Dumper=_Dumper, allow_unicode=True, width=1 << 20)
        for key, value in raw_settings.items()
    )
    # Strip the braces of a flow mapping, so that each top-level key starts a line.
    return "".join(text[1:-2] + "\n" if text.startswith("{") else text for text in documents)
