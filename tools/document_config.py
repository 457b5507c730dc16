"""Writes the table of keys in docs/configuration.md from the schema."""

import json
import re
from pathlib import Path

from pydantic.fields import FieldInfo

from megarl.config.section import Section
from megarl.config.validation import keys

PAGE = Path(__file__).resolve().parents[1] / "docs/configuration.md"
_MARK = "<!-- The rest is written by tools/document_config.py. -->\n"


def page() -> str:
    lines = [PAGE.read_text().partition(_MARK)[0] + _MARK.rstrip()]
    fields = dict(keys())
    for key, info in fields.items():
        is_section = any(other.startswith(f"{key}.") for other in fields)
        if "." not in key:
            lines += ["", f"## {key}", "", *[_meaning(info), ""] * bool(info.description)]
            lines += ["| Key | Default | Meaning |", "|---|---|---|"] * is_section
        elif info.description or not is_section:
            lines.append(f"| `{key}` | {_default(info)} | {_meaning(info)} |")
    return "\n".join(lines).replace("\n\n\n", "\n\n") + "\n"


def _meaning(info: FieldInfo) -> str:
    return re.sub(r"\s+", " ", info.description or "").replace("|", r"\|")


def _default(info: FieldInfo) -> str:
    if info.is_required():
        return "required"
    value = info.get_default(call_default_factory=True)
    return f"`{json.dumps(value.model_dump(exclude_defaults=True) if isinstance(value, Section) else value)}`"


if __name__ == "__main__":
    PAGE.write_text(page())
