"""The commands and their options. Each imports what it needs when it runs, so that --help answers at once."""

from __future__ import annotations

import gc
import json
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from dtensor.cli.source import Source
    from dtensor.program import Program

MAX_PICTURES = 8
MAX_CPU_DEVICES = 64  # that `run` asks of JAX by itself; each is a thread
Decorator = Callable[[Callable[..., None]], Callable[..., None]]


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except MemoryError:
            click.echo("error: this needs more memory than the machine has. Use smaller shapes.", err=True)
            ctx.exit(2)
        except Exception as error:
            from layouts.errors import CheckError, DTensorError

            if not isinstance(error, DTensorError):
                raise
            click.echo(f"{'failed' if isinstance(error, CheckError) else 'error'}: {error}", err=True)
            ctx.exit(1 if isinstance(error, CheckError) else 2)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="dtensor-spmd")
def commands() -> None:
    """Propagate layouts through a tensor program and expand it into per-device programs.

    FILE is StableHLO text, or a saved graph or plan; it may be gzipped, and - is standard input.
    Exit status: 0 done, 1 a check failed, 2 bad input.
    """


def _options(*decorators: Decorator) -> Decorator:
    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


graph_options = _options(
    click.argument("file"),
    click.option("--mesh", metavar="data=2,model=4", help="The mesh. The file's own layouts move to it."),
    click.option(
        "--layout",
        multiple=True,
        metavar="NAME=data,_",
        help="Fix a layout, by name or glob: _ is unsharded, ? is open, and data+model is two axes.",
    ),
    click.option("--layouts", multiple=True, metavar="FILE", help="Read layouts from a TOML or JSON file."),
    click.option("--shape", multiple=True, metavar="NAME=8,128", help="The shape of an input with ? dimensions."),
    click.option("--free", is_flag=True, help="Drop the file's own layouts."),
    click.option("--memory", metavar="SIZE", help="The most that a device may hold, such as 80GiB."),
    click.option("--hardware", metavar="NAME", help="Plan for the least time on a preset, or on a profile in a file."),
)
plan_options = _options(
    graph_options,
    click.option("--strict", is_flag=True, help="Refuse an op that has no sharding rule."),
    click.option("--fft", metavar="NAME", help="Force an FFT algorithm, such as ring."),
    click.option("--variant", multiple=True, metavar="OP=NAME", help="Force an algorithm of any kind of op."),
)
print_options = _options(
    click.option("--json", "as_json", is_flag=True, help="Print everything as JSON, which diff compares."),
    click.option("--top", type=click.IntRange(1), default=6, metavar="N", help="The rows in a table; 6 by default."),
    click.option("--all", "shows_all", is_flag=True, help="List every collective, input and result."),
    click.option("--show", metavar="PATTERN", help="List the values that a name, glob, file:line or scope matches."),
    click.option("--save", metavar="PLAN.json", help="Save the plan, which any command takes as FILE."),
    click.option("--max-wire-bytes", metavar="SIZE", help="Fail if a device sends more."),
    click.option("--max-peak-bytes", metavar="SIZE", help="Fail if a device holds more."),
)
_PRINT_KEYS = ("as_json", "top", "shows_all", "show", "save", "max_wire_bytes", "max_peak_bytes")


def _source(options: dict[str, Any], *outputs: str | None) -> Source:
    from dtensor.cli.source import Source

    source = Source(**{key: value for key, value in options.items() if key not in _PRINT_KEYS})
    for output in (*outputs, options.get("save")):
        source.require_new(output)
    return source


def _write(text: str, output: str | None) -> None:
    from dtensor.files import write_text

    if output is None or output == "-":
        click.echo(text, nl=False)
    else:
        write_text(output, text)


def _print_plan(program: Program, source: Source, options: dict[str, Any], estimates: bool) -> None:
    from dtensor.report.budget import assert_cost
    from dtensor.report.summary import listing, overview, summary

    notes, estimate = [], {}
    if estimates or options["as_json"]:
        from dtensor.hardware import as_hardware

        profile = as_hardware(source.hardware)
        seconds = profile.step_seconds(program)
        estimate = {"step_seconds": seconds, "step_seconds_estimated_for": profile.name}
        notes = [f"step_seconds: {seconds:.3g}, an estimate for {profile.name} at peak rates."]
    if options["save"]:
        program.plan.save(options["save"])
    if options["as_json"]:
        click.echo(json.dumps(summary(program) | estimate | {"seconds": source.seconds}))
    elif options["show"]:
        click.echo(listing(program.plan, program.plan.find(options["show"])), nl=False)
    else:
        click.echo(overview(program, None if options["shows_all"] else options["top"], notes), nl=False)
    assert_cost(program, wire_bytes=options["max_wire_bytes"], peak_bytes=options["max_peak_bytes"])


@commands.command()
@plan_options
@print_options
def plan(**options: Any) -> None:
    """Print the layouts, collectives and costs."""
    source = _source(options)
    _print_plan(source.program(), source, options, estimates=bool(source.hardware))


@commands.command()
@graph_options
@click.option("--devices", type=click.IntRange(1), metavar="N", help="Choose the mesh's shape too.")
@click.option("-o", "--output", metavar="OUT.toml", help="Save the layouts, for --layouts.")
@print_options
def search(devices: int | None, output: str | None, **options: Any) -> None:
    """Choose the layouts that are not given."""
    import time

    from dtensor.passes.planning.search import search

    source = _source(options, output)
    if output and options["save"] and os.path.realpath(output) == os.path.realpath(options["save"]):
        raise click.UsageError("Give -o and --save different files.")
    if devices and source.mesh:
        raise click.UsageError("Give --mesh or --devices, not both.")
    graph = source.graph()
    start = time.perf_counter()
    is_free = source.free and not source.has_layouts
    graph = graph if is_free else source.annotated(graph)
    found = search(
        graph,
        devices or (source.given_mesh() if is_free else None),
        memory=source.memory,
        hardware=source.hardware,
        free=is_free,
        progress=lambda step: click.echo(f"[{time.perf_counter() - start:5.1f} s] {step}", err=True),
    )
    program = found.program
    source.seconds["partition"] = time.perf_counter() - start
    if output:
        found.source.save_layouts(output)
    _print_plan(program, source, options, estimates=True)


@commands.command()
@plan_options
@click.argument("name")
def why(name: str, **options: Any) -> None:
    """Say why a value has its layout, or why a collective is there.

    NAME is a value's name or a glob, file:line, a scope, or a collective as `plan` lists it.
    """
    click.echo(_source(options).program().why(name))


@commands.command()
@plan_options
@click.argument("name")
def show(name: str, **options: Any) -> None:
    """Draw which device holds which block of a value."""
    plan = _source(options).program().plan
    for own, x in list(plan.find(name).items())[:MAX_PICTURES]:
        click.echo(f"{own}: {plan.layout(own).picture(x.shape)}")


@commands.command()
@plan_options
@click.option("-o", "--output", metavar="OUT.html", required=True, help="The file to write.")
def report(output: str, **options: Any) -> None:
    """Write one offline HTML page for exploring the plan."""
    from dtensor.report.page import page

    _write(page(_source(options, output).program()), output)


@commands.command()
@click.argument("before", metavar="A.json")
@click.argument("after", metavar="B.json")
@click.option("--all", "shows_all", is_flag=True, help="List every change.")
def diff(before: str, after: str, shows_all: bool) -> None:
    """Show what changed between two outputs of `plan --json`, or two saved plans."""
    from dtensor.report.diff import diff

    click.echo(diff(before, after, None) if shows_all else diff(before, after), nl=False)


@commands.command()
@plan_options
@click.option("--to", "target", type=click.Choice(["json", "dot", "text"]), default="json", help="The form.")
@click.option("-o", "--output", metavar="OUT", help="The file to write; standard output by default.")
def convert(target: str, output: str | None, **options: Any) -> None:
    """Write the annotated graph as JSON or text, or the planned one as DOT."""
    from dtensor.frontends.stored.graphs import graph_json
    from dtensor.report.dot import to_dot

    source = _source(options, output)
    if target == "dot":
        _write(to_dot(source.program().plan), output)
    else:
        _write((graph_json if target == "json" else str)(source.annotated(source.graph())), output)


@commands.command()
@click.argument("kind", type=click.Choice(["graph", "plan", "layouts"]))
def schema(kind: str) -> None:
    """Print the JSON Schema of a stored format."""
    from dtensor.frontends.stored.schemas import schema_text

    click.echo(schema_text(kind), nl=False)


@commands.command()
@plan_options
@click.option("--to", "target", type=click.Choice(["text", "python", "stablehlo"]), default="text", help="The form.")
@click.option("--device", type=int, metavar="N", help="Write one device's own view.")
@click.option("-o", "--output", metavar="OUT", help="The file to write; standard output by default.")
def emit(target: str, device: int | None, output: str | None, **options: Any) -> None:
    """Write the per-device program."""
    _write(_source(options, output).program().emit(target, device), output)


@commands.command()
@plan_options
@click.option("--inputs", metavar="IN.npz", help="Arrays by input name, or as arg0, arg1...; seeded ones by default.")
@click.option("--outputs", metavar="OUT.npz", help="Save the results, under the keys out0, out1...")
@click.option("--engine", type=click.Choice(["local", "mpi", "xla"]), default="local", help="Where it runs.")
@click.option("--check", is_flag=True, help="Compare every device's shards with the unsharded result.")
@click.option("--tolerance", type=click.FloatRange(0), help="For --check: relative to a result's largest value.")
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="For the seeded inputs.")
def run(
    inputs: str | None,
    outputs: str | None,
    engine: str,
    check: bool,
    tolerance: float | None,
    seed: int,
    **options: Any,
) -> None:
    """Run the program."""
    from dtensor.cli.running import read_inputs, require_room_to_run, write_results
    from dtensor.report.text import counted, table

    source = _source(options)
    source.require_new(outputs, inputs)
    program = source.program()
    gc.freeze()
    gc.enable()
    graph = program.graph
    require_room_to_run(program, engine)
    devices = len({device for mesh in program.plan.clusters for device in mesh.devices})
    if engine == "xla" and devices <= MAX_CPU_DEVICES and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(devices))
    args = graph.in_tree.unflatten(read_inputs(inputs, graph) if inputs else graph.sample_inputs(seed))
    if check:
        program.check(*args, engine=engine, tolerance=tolerance)
        shown = f"{counted(len(graph.outputs), 'result')} on {counted(devices, 'device')}"
        click.echo(f"The shards of {shown} match the unsharded run.")
    if outputs or not check:
        results = graph.out_tree.flatten(program.run(*args, engine=engine))
        if outputs:
            write_results(outputs, results)
        else:
            rows = zip(graph.outputs, program.output_layouts, results, strict=True)
            click.echo("\n".join(table((name, x.type, layout, _sample(y)) for (name, x), layout, y in rows)))


def _sample(array: Any) -> str:
    return " ".join([*map(str, array.ravel()[:4]), *["..."] * (array.size > 4)])
