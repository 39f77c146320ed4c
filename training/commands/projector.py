"""The command that finds a picture's latent."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import click

from dnnlib.commands import Command, run_command
from dnnlib.settings import options, pass_settings
from gpu_planner.plans.request import CardSettings
from training.commands import flags

_SEARCH = "The search"
_search = flags.section(_SEARCH)


@dataclass(frozen=True, kw_only=True)
class ProjectorSettings(flags.Settings):
    network: str = flags.network_flag(flags.files)
    outdir: Path = flags.outdir_flag(flags.files)
    targets: Sequence[str] = flags.files(
        str,
        "A picture, or a folder of them. Its middle is taken. May be repeated.",
        metavar="PATH",
        flag="--target",
        form="repeated",
        required=True,
    )
    save_video: bool = flags.files(bool, "Write proj.mp4, as it does by default.", value=True)
    weights: Path | None = flags.files(Path, "A folder with LPIPS's weights, instead of a download.", metavar="DIR")

    num_steps: int = _search(click.IntRange(1, 10**6), "1000 by default.", value=1000)
    seed: int = _search(flags.SEED_RANGE, "303 by default.", value=303)
    space: str = _search(
        click.Choice(["w", "w+"], case_sensitive=False),
        "One w for all layers (the default), or one for each: a closer fit that edits less well.",
        value="w",
    )
    noise_mode: str = _search(
        ("search", "const"),
        "Optimise the noise too (the default), or keep the network's, which suits the images of generate.py.",
        value="search",
    )
    classes: str | None = flags.class_flag(_search)
    label: str | None = flags.label_flag(_search)


@click.command(cls=Command, once=flags.LABEL_FLAGS)
@options(ProjectorSettings, flags.FILES, _SEARCH)
@flags.one_card_options
@pass_settings(ProjectorSettings, CardSettings)
def _project(settings: ProjectorSettings, cards: CardSettings) -> int:
    """Find the latent whose image is nearest to a picture, on the best free card.

    \b
      python projector.py --network ffhq.pkl --target me.jpg --outdir out
      python projector.py --network ffhq.pkl --target me.jpg --space w+ --save-video 0 --outdir out
      python projector.py --network ffhq.pkl --target photos --outdir out
    """
    from training.inference.device import open_generator
    from training.inference.targets import find_targets

    targets = find_targets(settings.targets, settings.outdir)
    with open_generator(settings.network, cards) as generator:
        from training.inference.project import Projector, Search

        search = Search(
            steps=settings.num_steps,
            seed=settings.seed,
            per_layer=settings.space == "w+",
            optimises_noise=settings.noise_mode == "search",
        )
        label = generator.labels.only(settings.classes, settings.label)
        Projector(generator, label, search, settings.weights).write(targets, settings.outdir, settings.save_video)
    return 0


def main() -> NoReturn:
    run_command(_project, "python projector.py")
