"""Problem files and options as plain data. A problem's text is never interpolated or executed."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from opnet.config.options import CONF
from opnet.errors import UserError
from opnet.files import open_text

# Aliases let a few lines of YAML stand for billions of values.
MOST_VALUES = 20_000
TAG = "tag:yaml.org,2002:"


def resolvers_without(loader: type[yaml.SafeLoader], *kinds: str) -> dict[Any, list[Any]]:
    return {
        first: [(tag, form) for tag, form in resolvers if tag.removeprefix(TAG) not in kinds]
        for first, resolvers in loader.yaml_implicit_resolvers.items()
    }


class OptionLoader(yaml.SafeLoader):
    """Numbers as in YAML 1.2, where `010` is ten, `1e-3` a number and `1:30` text; and no key comes twice."""

    yaml_implicit_resolvers = resolvers_without(yaml.SafeLoader, "int", "float", "timestamp", "value")

    def construct_whole(self, node: yaml.ScalarNode) -> int:
        return int(node.value, 0 if re.search("[xob]", node.value) else 10)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"'{key.value}' is given twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


DIGITS = r"[0-9]+(?:_[0-9]+)*"
WHOLE = rf"[-+]?(?:{DIGITS}|0x[0-9a-fA-F]+|0o[0-7]+|0b[01]+)$"
DECIMAL = rf"[-+]?(?:(?:{DIGITS}(?:\.(?:{DIGITS})?)?|\.{DIGITS})(?:e[-+]?[0-9]+)?|\.inf)$|\.nan$"
OptionLoader.add_implicit_resolver(f"{TAG}int", re.compile(WHOLE), list("-+0123456789"))
OptionLoader.add_implicit_resolver(f"{TAG}float", re.compile(DECIMAL, re.I), list("-+.0123456789"))
OptionLoader.add_constructor(f"{TAG}int", OptionLoader.construct_whole)


class ProblemLoader(OptionLoader):
    """In a problem `NO` and `on` are names."""

    yaml_implicit_resolvers = resolvers_without(OptionLoader, "bool")


ProblemLoader.add_implicit_resolver(f"{TAG}bool", re.compile(r"(?:true|false)$", re.I), list("tTfF"))


def read_yaml(file: Path, loader: type[OptionLoader], kind: str) -> tuple[Any, str]:
    """The file's content, and its text."""
    try:
        with file.open(encoding="utf-8") if file.is_relative_to(CONF) else open_text(file) as stream:
            text = with_plain_spaces(re.sub(r"(?m)^```.*", "", stream.read()))  # as copied from Markdown
        return plain(yaml.load(text, loader), itertools.count()), text
    except OSError as error:
        raise UserError(f"Cannot read the {kind} {file}: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError) as error:
        cause = str(error).replace("<unicode string>", str(file))
        raise UserError(f"The {kind} {file} is not valid YAML:\n{cause}") from None
    except RecursionError:
        raise UserError(f"The {kind} {file} is nested too deeply.") from None


def with_plain_spaces(text: str) -> str:
    """YAML allows only those. A tab is one level of the file's indentation."""
    text = re.sub("[\u00a0\u2007\u2009\u202f\u3000]", " ", text)
    level = min(map(len, re.findall(r"(?m)^ +(?=[^\s#])", text)), default=2)
    return re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(level), text).replace("\t", " ")


def read_problem(file: Path) -> dict[str, Any]:
    """The file's mapping, with the `name` of the file and, unless it is built in, its `folder`."""
    problem, _ = read_yaml(file, ProblemLoader, "problem file")
    if not isinstance(problem, dict):
        raise UserError(f"The problem file {file} must hold the keys domain, outputs and equations.")
    problem.pop("folder", None)
    problem["name"] = file.stem
    folder = file.parent.resolve()
    return problem if folder == CONF / "problem" else problem | {"folder": str(folder)}


def plain(value: Any, counter: Iterator[int]) -> Any:
    """A copy with text for keys and with aliases written out, so that an override changes one place."""
    if next(counter) >= MOST_VALUES:
        raise ValueError(f"it holds more than {MOST_VALUES:,} values")
    if isinstance(value, dict):
        return {str(key): plain(item, counter) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item, counter) for item in value]
    if not isinstance(value, str | int | float | None):
        raise ValueError(f"{value!r} is not a number, a text, a list or a mapping")
    return value


def literal(value: Any) -> Any:
    """The value with every `${` escaped, so that OmegaConf hands its text back unchanged."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def drop_stale_reference(changed: dict[str, Any], original: dict[str, Any]) -> None:
    """A built-in reference follows the constants and the end time, but solves only its own equations."""

    def solved(problem: dict[str, Any]) -> tuple[Any, ...]:
        domain = problem.get("domain")
        space = domain | {"t": None} if isinstance(domain, dict) else domain
        return space, *map(problem.get, ("equations", "outputs", "define", "parts", "shape"))

    reference = changed.get("reference")
    built_in = reference == original.get("reference") and str(reference).startswith("opnet.")
    if built_in and solved(changed) != solved(original):
        del changed["reference"]
