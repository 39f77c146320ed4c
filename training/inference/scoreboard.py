"""What calc_metrics.py does with its scores: prints each, adds it to its run's files, and sums up the repeats."""

import json
import logging
import statistics
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import click

from dnnlib.terminal import tracking
from dnnlib.text import printable
from metrics.catalogue import Metric
from training.events import Event, MetricComputed, ProgressUpdate, Subscriber
from training.report.page import Report
from training.rundir.logs import Reals, best_snapshots, metric_line, record_metric, recorded_scores
from training.rundir.options import OPTIONS_NAME
from training.scoring.settings import Wanted

_log = logging.getLogger(__name__)


class Scoreboard:
    """The scores that one command asks for: each metric with each seed, of some snapshots or of some pictures."""

    def __init__(
        self, sources: Iterable[Path], reals: dict[Metric, Reals], seeds: Sequence[int], of_pictures: bool
    ) -> None:
        """`reals` has the metrics to compute, each with the reals that it compares with."""
        self._sources = list(sources)
        self._reals = reals
        self._seeds = seeds
        self._of_pictures = of_pictures
        self._metrics = {metric.name: metric for metric in reals}
        self._results: dict[tuple[Path, Wanted], dict[str, float]] = {}

    def take_over(self, folder: Path) -> None:
        """Counts the scores that a run folder already has as computed."""
        for metric, reals in self._reals.items():
            for (name, seed), results in recorded_scores(folder, metric, reals).items():
                self._results[folder / name, Wanted(metric, seed)] = results

    def lacking(self) -> dict[Path, tuple[Wanted, ...]]:
        wanted = [Wanted(metric, seed) for metric in self._reals for seed in self._seeds]
        lacking = {path: tuple(one for one in wanted if (path, one) not in self._results) for path in self._sources}
        return {path: some for path, some in lacking.items() if some}

    def subscriber(self, cards: int, bars: ExitStack | None) -> Subscriber:
        """Returns a subscriber that prints each result. With `bars` it also shows the progress of each metric."""
        advance: dict[str, Callable[[int, int], None]] = {}

        def show(event: Event | ProgressUpdate) -> None:
            if isinstance(event, ProgressUpdate) and bars:
                if event.work not in advance:
                    bars.close()
                    advance[event.work] = bars.enter_context(tracking(event.work))
                advance[event.work](event.images, event.total)
            elif isinstance(event, MetricComputed):
                if bars:
                    bars.close()
                advance.clear()
                self._record(event, cards)

        return show

    def print_spreads(self) -> None:
        """Prints the mean and the sample deviation of each metric that has been computed with all of several seeds."""
        for path in self._sources:
            for metric in self._reals:
                keys = [(path, Wanted(metric, seed)) for seed in self._seeds]
                if len(keys) > 1 and all(key in self._results for key in keys):
                    self._print_spread(path, metric, [self._results[key] for key in keys])

    def _print_spread(self, path: Path, metric: Metric, repeats: Sequence[dict[str, float]]) -> None:
        columns = {key: [results[key] for results in repeats] for key in metric.result_keys}
        mean = {key: statistics.fmean(values) for key, values in columns.items()}
        std = {key: statistics.stdev(values) for key, values in columns.items()}
        summary = {"mean": mean, "std": std, "metric": metric.name, "seeds": list(self._seeds)}
        click.echo(json.dumps(summary | {"snapshot_pkl": self._snapshot_name(path)} | self._inputs(path, metric)))
        figures = "; ".join(f"{key} has mean {mean[key]:.6g} and deviation {std[key]:.3g}" for key in columns)
        _log.info(printable(f"{path.name}, over {len(repeats)} seeds: {figures}."))

    def _record(self, event: MetricComputed, cards: int) -> None:
        """Prints a result. If its snapshot lies in a run folder, that folder's files get the result too."""
        path, metric = event.snapshot, self._metrics[event.metric]
        self._results[path, Wanted(metric, event.seed)] = event.results
        line = metric_line(event, self._snapshot_name(path), cards, seed=event.seed, **self._inputs(path, metric))
        if self._is_in_run(path):
            # The folder may belong to someone else, and the result is printed in any case.
            with suppress(OSError):
                record_metric(path.parent, event.metric, line)
                if (path.parent / "report.html").exists():
                    Report(path.parent).update(best_snapshots(path.parent))
        click.echo(line)

    def _is_in_run(self, path: Path) -> bool:
        return not self._of_pictures and (path.parent / OPTIONS_NAME).exists()

    def _snapshot_name(self, path: Path) -> str | None:
        return None if self._of_pictures else path.name if self._is_in_run(path) else str(path)

    def _inputs(self, path: Path, metric: Metric) -> dict[str, object]:
        """Returns the keys of a line that say which images were read."""
        data, mirror = self._reals[metric]
        pictures = {"images": str(path)} if self._of_pictures else {}
        return {**pictures, "data": data, **({} if mirror is None else {"mirror": mirror})}
