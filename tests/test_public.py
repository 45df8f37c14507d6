"""The public names and signatures, which can never be taken back.

A change to `public.txt` may add a line, or a keyword with a default, and nothing else.
"""

import enum
import inspect
import re
from pathlib import Path

import spmd
import spmd.integrations.lightning
import spmd.integrations.transformers

MODULES = [spmd, spmd.fx, spmd.passes, spmd.pipelining]
MODULES += [spmd.integrations.transformers, spmd.integrations.lightning]
MADE_BY_SPMD = {spmd.Report, spmd.passes.Context, spmd.pipelining.Pipe}  # no public constructor
API_PAGE = Path(__file__).parents[1] / "docs" / "api.md"


def signature(fn):
    """As users write it: with no annotations, and no `self`."""
    given = inspect.signature(fn).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
    return str(inspect.Signature(plain))


def members(cls):
    """What spmd's own classes in its hierarchy define."""
    if cls.__module__.startswith("spmd.integrations"):  # its methods are for the library to call
        return []
    ours = [base for base in cls.__mro__ if base.__module__.partition(".")[0] == "spmd"]
    return sorted({name for base in ours for name in vars(base) if not name.startswith("_")})


def described(path, value):
    if isinstance(value, enum.EnumMeta):
        yield f"{path}: {', '.join(value.__members__)}"
    elif inspect.isclass(value):
        is_built = inspect.isfunction(value.__init__) and value not in MADE_BY_SPMD
        yield f"class {path}{signature(value.__init__) if is_built else ''}"
        for name in members(value):
            member = getattr(value, name)
            yield f"  .{name}{signature(member) if inspect.isroutine(member) else ''}"
    elif inspect.isfunction(value):
        yield path + signature(value)
    else:
        yield f"{path} = {value!r}" if isinstance(value, str) else path


def surface():
    names = [(module, name) for module in MODULES for name in sorted(module.__all__)]
    return [
        line
        for module, name in names
        for line in described(f"{module.__name__}.{name}", getattr(module, name))
    ]


def test_the_public_names_and_signatures_are_as_released():
    assert surface() == Path(__file__).with_name("public.txt").read_text().splitlines()


def test_the_api_page_lists_exactly_the_public_names():
    section = API_PAGE.read_text().split("## What is public")[1].split("\n## ")[0]
    listed = {module.__name__: set() for module in MODULES}
    for module, names in re.findall(r"^\| `(spmd[.a-z]*)` \|(.*?)\|", section, re.MULTILINE):
        listed[module].update(re.findall(r"`(\w+)`", names))
    assert listed == {module.__name__: set(module.__all__) for module in MODULES}
