"""Writes docs/api.md from the public signatures and docstrings: python docs/make_api.py

It reads the source and imports none of it, so it needs neither Metaflow nor Airflow.
"""

import ast
import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "api.md"
INTRODUCTION = """\
<!-- Made from the docstrings by `python docs/make_api.py`. Edit those, not this page. -->
# API reference

`gc` is `import gpucal_flow as gc`. Bad values and bad input raise [`GpucalError`](#gpucalerror).
A result's attributes are its stored keys: [The stored profile](profile.md) describes the nested ones.
"""
# By section: the package to import from, and its names. A name that is in no section goes under the last.
SECTIONS = {
    "Functions": ("gpucal_flow", "profile phase step check load merge history compare estimate pick"),
    "Metaflow": ("gpucal_flow", "gpu_profile gpu_profile_all gpu_fleet"),
    "Airflow": ("gpucal_flow.airflow", "GpuCheckOperator gpu_profile_task GpuFleetCheck GpuPodOperator"),
    "Types": (
        "gpucal_flow",
        "Watch Profile Finding Totals Recommendation Device Summary Series "
        "Comparison RunHistory Estimate Card Split Pick",
    ),
}
_PARAM = re.compile(r"^:param (\w+): (.*(?:\n +.*)*)\n?", re.M)


@cache
def parsed(module: str) -> ast.Module:
    path = ROOT / module.replace(".", "/")
    return ast.parse((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text(encoding="utf-8"))


def find(module: str, name: str) -> tuple[str, ast.stmt] | None:
    """The module and the statement that define a name, through our own imports."""
    for node in parsed(module).body:
        if getattr(node, "name", None) == name or (isinstance(node, ast.Assign) and text(node.targets[0]) == name):
            return module, node
    for node in ast.walk(parsed(module)):
        is_ours = isinstance(node, ast.ImportFrom) and node.module.startswith("gpucal_flow")
        if is_ours and any(alias.name == name for alias in node.names):
            return find(node.module, name)
    return None


def exported(package: str) -> list[str]:
    return [name for name in ast.literal_eval(find(package, "__all__")[1].value) if name != "__version__"]


def text(node: ast.expr | None) -> str:
    return ast.unparse(node).replace("'", '"') if node else ""


def spelt_out(module: str, node: ast.expr | None) -> str:
    """An annotation or a default, with our aliases and constants replaced by their values."""

    def value(name: re.Match[str]) -> str:
        found = find(module, name[0])
        return spelt_out(found[0], found[1].value) if found and isinstance(found[1], ast.Assign) else name[0]

    return re.sub(r"(?<![\w.\"])_?[A-Z]\w+", value, text(node))


def members(module: str, node: ast.ClassDef) -> Iterator[tuple[str, ast.stmt, ast.stmt]]:
    """Each statement of a class and of its bases that are ours, with its module and the next statement."""
    for base in node.bases:
        if isinstance(base, ast.Name) and (found := find(module, base.id)):
            yield from members(*found)
    for member, following in pairwise([*node.body, ast.Pass()]):
        yield module, member, following


def table(heading: list[str], rows: list[list[str]]) -> list[str]:
    lines = (" | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in row) for row in [heading, *rows])
    first, *rest = (f"| {line} |" for line in lines)
    return ["\n".join([first, "|---" * len(heading) + "|", *rest])] if rows else []


def code(source: str) -> str:
    return source and f"`{source}`"


def call(module: str, name: str, function: ast.FunctionDef, meanings: dict[str, str]) -> tuple[str, list[str]]:
    """A short signature, and the table of its arguments."""
    given = function.args
    positional = [*given.posonlyargs, *given.args]
    defaults = dict(zip(reversed(positional), reversed(given.defaults), strict=False))
    defaults |= dict(zip(given.kwonlyargs, given.kw_defaults, strict=True))
    shown = [one for one in positional if one.arg not in ("self", "decorated")]
    stars = {given.vararg: "*", given.kwarg: "**"}
    rows = [
        [
            code(stars.get(one, "") + one.arg),
            code(spelt_out(module, one.annotation)),
            code(spelt_out(module, defaults.get(one))),
            meanings.get(one.arg, ""),
        ]
        for one in [*shown, given.vararg, *given.kwonlyargs, given.kwarg]
        if one
    ]
    names = [one.arg + (f"={text(defaults[one])}" if one in defaults else "") for one in shown]
    names += [f"*{given.vararg.arg}"] if given.vararg else ["*"] * bool(given.kwonlyargs)
    returns = "" if function.name == "__init__" else f" -> {text(function.returns).strip(chr(34))}"
    signature = f"{name}({', '.join(names + ['...'] * bool(given.kwonlyargs))}){returns}"
    columns = 4 if meanings else 3
    return signature, table(["Argument", "Type", "Default", "Meaning"][:columns], [row[:columns] for row in rows])


def attributes(module: str, node: ast.ClassDef) -> list[str]:
    rows = []
    for home, member, following in members(module, node):
        if isinstance(member, ast.AnnAssign):
            has_docstring = isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
            meaning = following.value.value if has_docstring else ""
            rows.append([text(member.target), spelt_out(home, member.annotation), meaning])
        elif isinstance(member, ast.FunctionDef) and len(member.args.args) == 1:  # those with arguments are internal
            name = member.name if member.decorator_list else f"{member.name}()"
            rows.append([name, spelt_out(home, member.returns), ast.get_docstring(member) or ""])
    rows = [[code(name), code(kind.strip('"')), meaning] for name, kind, meaning in rows if not name.startswith("_")]
    return table(["Attribute", "Type", "Meaning"], rows)


def entry(package: str, name: str, is_result: bool) -> list[str]:
    module, node = find(package, name)
    docstring = (ast.get_docstring(node) or "").replace("``", "`")
    meanings, prose = dict(_PARAM.findall(docstring)), _PARAM.sub("", docstring).strip()
    if isinstance(node, ast.ClassDef):
        if is_result:
            return [f"### {name}", prose, *attributes(module, node)]
        constructors = [one[:2] for one in members(module, node) if getattr(one[1], "name", None) == "__init__"]
        module, node = constructors[-1]
    signature, arguments = call(module, name, node, meanings)
    return [f"### {name}", f"```text\n{signature}\n```", prose, *arguments]


def page() -> str:
    listed = {name for _, names in SECTIONS.values() for name in names.split()}
    blocks = [INTRODUCTION.rstrip()]
    for title, (package, names) in SECTIONS.items():
        is_last = title == list(SECTIONS)[-1]
        others = [name for name in exported(package) if name not in listed] if is_last else []
        blocks += [f"## {title}", f"Import these from `{package}`."]
        blocks += [block for name in [*names.split(), *others] for block in entry(package, name, is_last)]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
