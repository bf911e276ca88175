"""A MkDocs hook that adds a page of docstrings. Many names exist only once devkit is imported."""

import importlib
import inspect
import re
import textwrap
from dataclasses import is_dataclass
from enum import Enum

MODULES = "", "approx", "cpp", "distributed", "memory", "mx", "nvmath_api", "random", "sparse"
MODULES += "stages", "testing", "tile"
# A heading such as "Args:", and the indented lines under it.
SECTION = re.compile(r"^(Args|Attributes|Example|Raises|Returns):\n((?:\n*    .*)+)", re.MULTILINE)


def signature(value):
    """Leave out the annotations, since the docstring says what each argument takes."""
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return ""
    kept = [p.replace(annotation=p.empty) for p in parameters if not re.match("self$|_", p.name)]
    return "" if hasattr(value, "_steps") else str(inspect.Signature(kept))


def section(match):
    """Make an example a block of code, and named entries a list."""
    heading, body = match[1], textwrap.dedent(match[2])
    if heading == "Example":
        return f"**Example**\n\n```python\n{body}\n```"
    body = re.sub(r"(`[^`]*`)|<", lambda m: m[1] or "&lt;", body)  # A C++ template is no HTML tag.
    if heading != "Returns":
        body = re.sub(r"^(\S[^:]*):", r"- `\1`:", body, flags=re.MULTILINE)
    return f"**{heading}**\n\n{body}"


def description(value):
    """Return the docstring as Markdown. A constant has only its type's, so show its value."""
    is_foreign = type(value).__module__.partition(".")[0] not in ("devkit", "typing_ext")
    if is_foreign and value.__doc__ == type(value).__doc__:
        return f"`{value!r}`"
    return SECTION.sub(section, inspect.getdoc(value) or "")


def entry(name, value, level="###"):
    is_enum = inspect.isclass(value) and issubclass(value, Enum)
    shown = "" if is_enum else signature(getattr(value, "_fixture_function", value))
    lines = [f"{level} `{name}`", f"`{name}{shown}`" * bool(shown), description(value)]
    if is_enum:
        lines.append(", ".join(f"`{member}`" for member in value.__members__))
    elif inspect.isclass(value):
        fields = vars(value).get("__dataclass_fields__", ()) if is_dataclass(value) else ()
        for member, held in vars(value).items():
            if (
                not member.startswith("_")
                and member not in fields
                and getattr(held, "__doc__", None)
            ):
                lines.append(entry(f"{name}.{member}", getattr(held, "__func__", held), "####"))
    return "\n\n".join(filter(None, lines))


def public_names():
    """By module, less the vector types."""
    devkit = importlib.import_module("devkit")
    for name in MODULES:
        module = getattr(devkit, name, None) or importlib.import_module(f"devkit.{name}".strip("."))
        named = (
            (n, getattr(module, n)) for n in sorted(module.__all__) if n not in devkit.vectors.NAMED
        )
        yield f"devkit.{name}".strip("."), {n: v for n, v in named if not inspect.ismodule(v)}


def on_files(files, config):
    from mkdocs.structure.files import File

    parts = ["# Functions and classes"]
    for module, names in public_names():
        parts += [f"## `{module}`", *(entry(*pair) for pair in names.items())]
    files.append(File.generated(config, "docstrings.md", content="\n\n".join(parts)))
    return files
