"""Everything that a program can be written against. It may only grow.

public_api.txt lists today's API, and running this module writes it. Each release's copy is frozen in
formats/, and today's API must include all of it.
"""

import ast
import inspect
import re
from pathlib import Path

import msgspec
import pytest

import fedort
from fedort.algorithms.tracing.client import ClientView
from fedort.algorithms.tracing.model import Batch, Forward
from fedort.algorithms.tracing.variables import Store
from fedort.algorithms.tracing.vector import Vector
from fedort.cli.commands import fedort as commands
from fedort.core.manifest import Parameter
from fedort.engine.loop import Progress
from fedort.sweeping.results import Results
from fedort.wire import federation_pb2 as pb

PINNED = Path(__file__).with_name("public_api.txt")
RELEASED = sorted(PINNED.parent.glob("formats/*/public_api.txt"))
# Users receive instances of these classes and never construct them, so their constructors are not public.
GIVEN = {
    "Activity",
    "Round",
    "Aggregate",
    "Candidate",
    "Draw",
    "CohortRule",
    "Updates",
    "Reducer",
    "ServerRule",
    "Progress",
    "Results",
    "Parameter",
}
TRACED = ClientView, Batch, Forward, Store, Vector  # what an algorithm computes with
GIVEN |= {kind.__name__ for kind in TRACED}
# Unset, it is on only where the model's input is sized from the data, which release 1 refused.
SAME_MEANING = {"key data.standardize = False": "key data.standardize"}
SIGNATURE = re.compile(r"(\S+?)(\(.*\))")
INTERNAL = ("(Vector).of", "(Vector).leaves")


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"]))


def describe(name, thing):
    if inspect.isroutine(thing):
        yield name + signature(thing)
    elif name in ("strategies", "algorithms"):
        for member in thing.__all__:
            yield from describe(f"{name}.{member}", getattr(thing, member))
    elif not inspect.isclass(thing):
        yield name
    elif issubclass(thing, Exception):
        yield f"{name} < {', '.join(base.__name__ for base in thing.__bases__)}"
    else:
        yield name + (
            signature(thing.__init__) if "__init__" in vars(thing) and thing.__name__ not in GIVEN else ""
        )
        for member in sorted({*vars(thing), *inspect.get_annotations(thing)}):
            if not member.startswith("_") or member in ("__call__", "__enter__"):
                yield from describe(f"{name}.{member}", getattr(thing, member, None))


def keys(kind, place):
    """Each experiment key, with any plain default."""
    for inner in getattr(kind, "types", ()) or filter(None, [getattr(kind, "item_type", None)]):
        yield from keys(inner, place)
    for field in getattr(kind, "fields", ()):
        is_plain = isinstance(field.default, int | float | str | tuple)
        yield f"{place}{field.name}" + f" = {field.default!r}" * is_plain
        yield from keys(field.type, f"{place}{field.name}.")
    for name, defaults in getattr(getattr(kind, "cls", None), "KINDS", {}).items():
        stated = (f"{k}={v}" if isinstance(v, int | float) else k for k, v in defaults.items())
        yield f"{place[:-1]}: {name}({', '.join(stated)})"


def surface():
    things = {name: getattr(fedort, name) for name in fedort.__all__}
    things |= {f"({kind.__name__})": kind for kind in (Parameter, Progress, Results, *TRACED)}
    lines = [
        line
        for name, thing in things.items()
        for line in describe(name, thing)
        if not line.startswith(INTERNAL)
    ]
    for name, command in commands.commands.items():
        lines.append(f"fedort {name}")
        lines += [f"fedort {name} {'|'.join(option.opts)}" for option in command.params]
    lines += keys(msgspec.inspect.type_info(fedort.Experiment), "key ")
    lines += [f"rpc {method.name}" for method in pb.DESCRIPTOR.services_by_name["Federation"].methods]
    for message in pb.DESCRIPTOR.message_types_by_name.values():
        lines += [f"wire {message.name}.{field.name} = {field.number}" for field in message.fields]
    return lines


def test_names_signatures_options_keys_and_messages():
    assert surface() == PINNED.read_text().splitlines()
    assert dir(fedort) == sorted(fedort.__all__)
    assert not hasattr(fedort, "Coordinator")


def parse_signature(text):
    """The positional names, each default (None if required), any * and **, and the positional-only count."""
    arguments = ast.parse(f"def f{text.replace('<factory>', '...')}: pass").body[0].args
    positional = [argument.arg for argument in (*arguments.posonlyargs, *arguments.args)]
    names = positional + [argument.arg for argument in arguments.kwonlyargs]
    values = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
    defaults = {name: value and ast.unparse(value) for name, value in zip(names, values, strict=True)}
    stars = {star for star, part in (("*", arguments.vararg), ("**", arguments.kwarg)) if part}
    return positional, defaults, stars, len(arguments.posonlyargs)


def accepts_every_call(old, new):
    """Whether each call that fits the old signature means the same under the new one."""
    (old_order, old_defaults, old_stars, old_unnamed) = parse_signature(old)
    (new_order, new_defaults, new_stars, new_unnamed) = parse_signature(new)
    return (
        old_order == (new_order if "*" in old_stars else new_order[: len(old_order)])
        and old_stars <= new_stars
        and new_unnamed <= old_unnamed
        and all(
            name in new_defaults and old in (None, new_defaults[name]) for name, old in old_defaults.items()
        )
        and all(name in old_defaults or default for name, default in new_defaults.items())
    )


def broken(released, current):
    """The released lines that are gone, apart from signatures that have only gained optional parameters."""
    signatures = dict(match.groups() for line in current if (match := SIGNATURE.fullmatch(line)))

    def has_grown(line):
        if line.startswith("key ") and line.endswith(")"):  # a kind, whose keys may be joined by unset ones
            return any(re.fullmatch(re.escape(line[:-1]) + r"(, \w+)+\)", other) for other in current)
        match = SIGNATURE.fullmatch(line)
        return match and match[1] in signatures and accepts_every_call(match[2], signatures[match[1]])

    return [line for line in released if SAME_MEANING.get(line, line) not in current and not has_grown(line)]


def test_every_released_api_still_works():
    assert RELEASED
    for path in RELEASED:
        assert broken(path.read_text().splitlines(), surface()) == [], path


@pytest.mark.parametrize(
    ("old", "new", "is_compatible"),
    [
        ("f(a, *, b=1)", "f(a, c=2, *, b=1, d=None, **more)", True),
        ("f(a, *, b)", "f(a=0, b=1)", True),
        ("f(*, a=<factory>)", "f(*, b=1, a=<factory>)", True),
        ("f(a)", "g(a)", False),
        ("f(a)", "f(b)", False),
        ("f(a)", "f(a, b)", False),
        ("f(a)", "f(a, /)", False),
        ("f(a, b=1)", "f(a)", False),
        ("f(a, b=1)", "f(a, b)", False),
        ("f(a, b=1)", "f(a, b=2)", False),
        ("f(a, b=1)", "f(a, *, b=1)", False),
        ("f(a, b=1)", "f(a, c=0, b=1)", False),
        ("f(a, **more)", "f(a)", False),
        ("f(*inputs)", "f(a=0, *inputs)", False),
        ("key seed = 0", "key seed = 1", False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(old, new, is_compatible):
    assert broken([old], [new]) == ([] if is_compatible else [old])


def test_importing_fedort_loads_no_heavy_library(cli):
    script = "import sys, fedort.cli; print({'numpy', 'onnx', 'onnxruntime', 'grpc'} & sys.modules.keys())"
    assert cli.python("-c", script).exits(0).stdout == "set()\n"


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
