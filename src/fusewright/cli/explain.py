"""`fusewright explain` and `fusewright check`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from fusewright.cli.options import (
    AsJson,
    Dtype,
    DtypeOption,
    Level,
    Quantize,
    Settings,
    configuration,
    progress,
    stage,
)
from fusewright.errors import ConfigError, LostFusions
from fusewright.files import write_atomically

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A hub name, a folder or a config.json.", show_default=False)
]
TargetName = Annotated[
    str | None, typer.Option("--target", help="Plan for this GPU, such as h100 or mi355x.")
]
Ranks = Annotated[int | None, typer.Option("--tp", min=1, help="Plan for so many tensor-parallel ranks.")]
AllLayers = Annotated[bool, typer.Option("--all-layers", help="Trace the layers that repeat, too.")]
Dump = Annotated[
    Path | None,
    typer.Option(file_okay=False, metavar="DIR", help="Write each graph before and after the pass."),
]


def explain(
    name: Model,
    target: TargetName = None,
    tp: Ranks = None,
    quantize: Quantize = None,
    dtype: DtypeOption = "auto",
    level: Level = None,
    settings: Settings = None,
    all_layers: AllLayers = False,
    weights: Annotated[
        bool, typer.Option("--weights", help="Load the model onto this machine's device, and run the checks.")
    ] = False,
    as_json: AsJson = False,
    html: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Also write the report as a page.")
    ] = None,
    dump: Dump = None,
) -> None:
    """Show what fuses, and why the rest does not. Covers prefill and decode; needs no weights or GPU."""
    config = configuration(level, settings, target=target, dump=dump)
    if weights and (tp or 1) > 1:
        raise ConfigError("--tp is planned without weights; leave out --weights")
    with stage(f"Tracing {name}"):
        from fusewright.tools.explain.explain import explain_model

        model = _with_weights(name, dtype) if weights else name
        report = explain_model(model, config, quantize, tp=tp or 1, dtype=dtype, all_layers=all_layers)
    print(report.to_json() if as_json else report)
    if html:
        from fusewright.reporting.html import render_page

        write_atomically(html, render_page(report))
        progress.print(f"Wrote {html}")


def _with_weights(name: str, dtype: str) -> Any:
    from fusewright.hf.configs import load_config
    from fusewright.hf.loading import has_weights, load_model, random_model
    from fusewright.target import default_device

    if has_weights(name):
        return load_model(name, default_device(), dtype)
    return random_model(load_config(name), default_device(), dtype)


def check(
    name: Model,
    against: Annotated[Path, typer.Option(dir_okay=False, help="The baseline.")] = Path("fusions.json"),
    update: Annotated[bool, typer.Option("--update", help="Write the baseline.")] = False,
    target: TargetName = None,
    tp: Ranks = None,
    quantize: Quantize = None,
    dtype: Annotated[Dtype | None, typer.Option(help="auto keeps the configuration's.")] = None,
    level: Level = None,
    settings: Settings = None,
    all_layers: AllLayers = False,
    dump: Dump = None,
) -> None:
    """Exit with 1 if a site has lost a part or its provider. Options that are left out are the baseline's."""
    from fusewright.tools.explain.gate import assert_fusions

    config = configuration(level, settings) if level is not None or settings else None
    given: dict[str, Any] = {"target": target, "tp": tp, "dump": dump, "quantize": quantize, "dtype": dtype}
    try:
        with stage(f"Tracing {name}"):
            options = {option: item for option, item in (given | {"all_layers": all_layers}).items() if item}
            report = assert_fusions(name, against, config, update=update, **options)
    except LostFusions as lost:
        print(lost)
        raise typer.Exit(1) from None
    fused = sum(site.status == "fused" for site in report.sites)
    print(
        f"{'Wrote' if update else 'Nothing is lost against'} {against}: {fused} sites fuse on {report.target}"
    )
