"""Text and YAML files, read the same way everywhere."""

import json
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from yolomods.errors import UserError

# How YAML spells "no value".
NOTHING = ("", "~", "null", "None")


def read_text(path: Path) -> str:
    content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from error


def read_lines(path: Path) -> list[str]:
    """The lines that are not blank, stripped."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def clean_name(name: str) -> str:
    """A name without the differences that nobody can see: spaces around it, and accents that macOS stores apart."""
    return unicodedata.normalize("NFC", name.strip())


def require_unique_keys(mapping: yaml.Node, where: str = "") -> None:
    """PyYAML would keep the last value in silence."""
    for key, count in Counter(str(key.value) for key, _ in mapping.value).items():
        if count > 1:
            raise yaml.YAMLError(f"the key '{key}' is there {count} times{where}")


class _TextLoader(yaml.BaseLoader):
    """Keeps every value as text, so that classes named `no` or `010` survive, and refuses repeated keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        require_unique_keys(node)
        return super().construct_mapping(node, deep)


def read_yaml(path: Path, loader: type[yaml.BaseLoader] = _TextLoader) -> Any:
    try:
        return yaml.load(read_text(path), loader)
    except RecursionError:
        raise UserError(f"{path} is nested too deeply, or holds an alias inside itself.") from None
    except yaml.YAMLError as error:
        hint = " Put Windows paths in single quotes." if "escape" in str(error) else ""
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}," if mark else ""
        raise UserError(f"{path}{line} is not valid YAML: {getattr(error, 'problem', error)}.{hint}") from error
