"""interface.txt lists what programs may rely on. Lines may be added to it, and none may change or go."""

import inspect
from pathlib import Path

import msgspec
import typer

import tp_runtime
from tests.support.serving import as_async
from tp_runtime import toolkit
from tp_runtime.cli import app
from tp_runtime.openai.server.app import make_app
from tp_runtime.openai.server.settings import Settings
from tp_runtime.options import Options
from tp_runtime.ray import data, serve


def parameters(name, function):
    yield name + " is a coroutine" * inspect.iscoroutinefunction(function)
    for index, one in enumerate(inspect.signature(function).parameters.values()):
        place = index if one.kind == one.POSITIONAL_OR_KEYWORD else one.kind.description
        if one.name != "self" and not one.name.startswith("_"):
            yield f"{name}({place}: {one.name}{'' if one.default is one.empty else f'={one.default!r}'})"


def python_names():
    for module in (tp_runtime, toolkit, data, serve):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(value):
                yield from parameters(name, value)
            elif issubclass(value, Exception):
                yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-2])
            else:
                yield from parameters(name, value)
                for member, inner in inspect.getmembers(value):
                    if member == "__call__" or not member.startswith("_"):
                        if inspect.isfunction(inner):
                            yield from parameters(f"{name}.{member}", inner)
                        elif isinstance(inner, property):
                            yield f"{name}.{member}"
    yield from (f"option {field.name}={field.default!r}" for field in msgspec.structs.fields(Options))


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"tp-runtime {name}"
        names = (flag for one in command.params for flag in (*one.opts, *one.secondary_opts))
        yield from (f"tp-runtime {name} {flag}" for flag in names if flag.startswith("-"))


def routes(llm, folder):
    described = make_app(as_async(llm), Settings(base_names=["base"], loadable=folder, trainer_routes=True)).openapi()
    yield from (f"{method.upper()} {path}" for path, methods in described["paths"].items() for method in methods)
    for name, schema in described["components"]["schemas"].items():
        yield from (f"{name}.{field}" for field in schema["properties"] if name.endswith("Body"))


def test_the_public_interface_is_the_recorded_one(tiny_llm, tmp_path):
    recorded = set(Path(__file__).with_name("interface.txt").read_text().splitlines())
    found = {*python_names(), *flags(), *routes(tiny_llm, tmp_path)}
    assert not recorded - found, "this breaks programs written against an earlier release"
    assert not found - recorded, "if these are meant to be public for good, add them to interface.txt"
