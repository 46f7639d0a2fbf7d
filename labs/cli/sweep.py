"""Train a grid of short runs and find the best learning rate at each width. Takes all that `train`
takes. Run it again to go on after a stop, or to add points."""

import argparse
from dataclasses import asdict
from pathlib import Path

from data_prep.errors import BootcampError
from labs.cli.outcome import Outcome
from labs.cli.train_flags import add_train_flags, train_config
from labs.train import TrainConfig, coordinate_check, sweep
from labs.train.sweeps import best_points

TAKES_OTHER_WORDS = True

_KINDS = {"standard": [False], "mup": [True], "both": [False, True]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--lrs", type=float, nargs="+", default=[], metavar="X")
    parser.add_argument("--widths", type=int, nargs="+", default=[], metavar="N")
    parser.add_argument("--init-stds", type=float, nargs="+", default=[], metavar="X")
    parser.add_argument("--parametrisation", choices=_KINDS, help="default: as --use-mup says")
    parser.add_argument("--coordinate-check", action="store_true", help="make that, at --widths")
    parser.add_argument(
        "--output",
        type=Path,
        default="sweep.json",
        help="with a .png beside it (default: sweep.json)",
    )
    add_train_flags(parser)


def run(arguments: argparse.Namespace) -> Outcome:
    from labs.train.curves import save_figure
    from labs.train.sweep_plots import plot_sweep

    config, plot = train_config(arguments), arguments.output.with_suffix(".png")
    if arguments.output == plot:
        raise BootcampError("--output is for the results, with the plot beside it. Name it *.json.")
    kinds = _KINDS.get(arguments.parametrisation, [config.use_mup])
    if arguments.coordinate_check:
        return _check(config, arguments.widths, kinds, plot)
    points = sweep(
        config,
        arguments.output,
        arguments.lrs or [config.lr],
        widths=arguments.widths,
        init_stds=arguments.init_stds,
        mup=kinds,
    )
    save_figure(plot_sweep(points), plot)
    best = best_points(points)
    lines = [
        f"{'muP' if p.mup else 'standard':9} width {p.width:<6} best --lr {p.lr:<10.4g} "
        f"--init-method-std {p.init_std:<7g} loss {p.val_loss:.4f}"
        + "  (at the edge: widen --lrs)"
        * (p.lr in (min(q.lr for q in points), max(q.lr for q in points)))
        for p in best
    ]
    lines.append(f"{sum(p.val_loss is None for p in points)} of {len(points)} diverged. See {plot}")
    values = {"points": [asdict(p) for p in points], "best": [asdict(p) for p in best]}
    return Outcome(values | {"path": arguments.output, "plot": plot}, "\n".join(lines))


def _check(config: TrainConfig, widths: list[int], kinds: list[bool], plot: Path) -> Outcome:
    from labs.train.curves import save_figure
    from labs.train.sweep_plots import plot_coordinates
    from labs.train.widths import parametrised

    widths = widths or [config.hidden_size * 2**n for n in range(4)]
    checks = {mup: coordinate_check(parametrised(config, mup), widths) for mup in kinds}
    save_figure(plot_coordinates(checks), plot)
    named = {"mup" if mup else "standard": moved for mup, moved in checks.items()}
    lines = [
        f"{name:9}" + "".join(f"{width:>6}: {sizes[-1]:<8.3g}" for width, sizes in moved.items())
        for name, moved in named.items()
    ]
    return Outcome(named | {"plot": plot}, "\n".join([*lines, f"See {plot}"]))
