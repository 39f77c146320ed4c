"""Says what a finding means, and makes the command that would cure it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from training.config.augpipe import spell_augpipe
from training.config.recipe import Recipe
from training.config.resume_command import train_command
from training.rundir.checkpoint import unchecked_checkpoints
from training.rundir.health import Cure, Figures, Finding, HealthLine
from training.rundir.points import snapshots_of

# A generator that started from random weights draws little but smudges for about this many steps.
_YOUNG_STEPS = 200
_GAMMA_FACTOR = 4
# Karras et al. saw no leaks below a p of 0.8, and this leaves a margin.
_SAFE_P = 0.6
# Below this p, whatever looks like a leak has another cause.
HARMLESS_P = 0.3
_STRICT_TARGET = 0.4
# ADA adapts this fast, in kimg, in transfer learning.
_QUICK_ADA_KIMG = 100
_LEAKING_TRANSFORMS = {
    "turned": {"rotate90", "rotate"},
    "mirrored": {"xflip"},
    "inverted": {"lumaflip"},
    "tinted": {"hue", "saturation"},
}


@dataclass(frozen=True, kw_only=True)
class Training:
    """What is known of how a snapshot was trained."""

    # Without a run's folder, the recipe is a guess from the snapshot.
    recipe: Recipe
    # This is the recipe that --cfg stands for.
    usual: Recipe
    # This is None if a lone snapshot does not say.
    p: float | None
    folder: Path | None
    # These flags go into every command: the cards and --extend for a run, and the dataset for a lone snapshot.
    flags: Sequence[str]
    visible_devices: str | None = None


def is_young(recipe: Recipe, kimg: float, is_transfer: bool) -> bool:
    """Says whether it is too early for a finding to mean that anything is wrong."""
    return not is_transfer and kimg * 1000 < _YOUNG_STEPS * (recipe.batch_start or recipe.batch)


def describe(finding: Finding, figures: Figures) -> str:
    if finding == "collapse":
        return f"The generator has collapsed: its images have {figures.variety:.0%} of the variety of the reals."
    if finding == "copies":
        return (
            f"The generator copies its training images: {figures.copies:.0%} of the fakes are copies, where "
            f"{figures.copies_among_reals:.0%} of the reals are as close to another real."
        )
    return (
        f"Augmentations have leaked: {figures.leak:.0%} of the fakes look changed, most often {figures.leak_kind}, "
        f"where {figures.leak_among_reals:.0%} of the reals do."
    )


def cures_for(figures: Figures, history: Sequence[HealthLine], training: Training) -> list[Cure]:
    """Returns a cure for each finding. `history` ends with this snapshot's line, and is empty for a lone snapshot."""
    cures = []
    for finding in figures.findings:
        # A leak confuses the discriminator, and so often brings a collapse that ends with it.
        cause = "leak" if finding == "collapse" and "leak" in figures.findings else finding
        since, sound = _onset(finding, history)
        kimg, start, where = _start(training, sound)
        settings, effect = _REMEDIES[cause](figures, training, kimg)
        words = [*training.flags, *start, *(word for setting in settings.items() for word in setting)]
        began = "" if since is None else f" It shows from {since:g} kimg on."
        advice = f"{describe(finding, figures)}{began} This command {where}, and {effect}"
        command = train_command(words, training.visible_devices)
        cures.append(Cure(finding=finding, since_kimg=since, advice=advice, command=command))
    return cures


def _onset(finding: Finding, history: Sequence[HealthLine]) -> tuple[float | None, float]:
    """Returns the kimg since which the finding has lasted, and that of the last snapshot before without any, or 0."""
    lines = list(history)
    since = None
    while lines and finding in lines[-1].findings:
        since = lines.pop().kimg
    return since, next((line.kimg or 0 for line in reversed(lines) if not line.findings), 0)


def _start(training: Training, sound_kimg: float) -> tuple[float, list[str], str]:
    """Returns the last point that is left up to that kimg, with the flags that start from there, and those in words."""
    if not (folder := training.folder):
        return 0, [], "trains anew"
    points = sorted({*snapshots_of(folder), *(checkpoint.kimg for checkpoint in unchecked_checkpoints(folder))})
    earlier = [kimg for kimg in points if 0 < kimg <= sound_kimg]
    kimg = earlier[-1] if earlier else points[0]
    flags = ["--outdir", str(folder.parent), "--resume", f"{folder}@{kimg:.3f}", "--branch"]
    which = "before it began" if earlier else "the earliest point that is left"
    return kimg, flags, f"branches from {kimg:g} kimg, {which}"


def _against_collapse(figures: Figures, training: Training, kimg: float) -> tuple[dict[str, str], str]:
    recipe, usual = training.recipe, training.usual
    settings = {"--gamma": _stronger_gamma(training, kimg)}
    rates = {"--glr": (recipe.g_lr, usual.g_lr), "--dlr": (recipe.d_lr, usual.d_lr)}
    if any(own != normal for own, normal in rates.values()):
        settings |= {flag: f"{normal:g}" for flag, (_, normal) in rates.items()}
    if not recipe.transforms:
        settings["--aug"] = "ada"
    also = "" if len(settings) == 1 else " The other flags restore the recipe's usual settings."
    return settings, f"raises gamma, which steadies the discriminator.{also}"


def _against_copies(figures: Figures, training: Training, kimg: float) -> tuple[dict[str, str], str]:
    recipe = training.recipe
    settings = {
        "--gamma": _stronger_gamma(training, kimg),
        "--aug": "ada",
        "--target": f"{min(recipe.ada_target or 1, _STRICT_TARGET):g}",
        "--ada-kimg": f"{min(recipe.ada_kimg, _QUICK_ADA_KIMG):g}",
    }
    return settings, (
        "regularises and augments more. That only puts the copying off: the lasting cures are more pictures, or a "
        "snapshot from before it began."
    )


def _against_leak(figures: Figures, training: Training, kimg: float) -> tuple[dict[str, str], str]:
    recipe = training.recipe
    cap = {"--max-p": f"{min(_SAFE_P, recipe.max_p):g}"}
    # A high p from the first step on leaks even below the usual limit, as nothing has yet shown which way is up.
    if recipe.augment_p >= HARMLESS_P:
        return {"--aug": "ada", "--initstrength": "0", **cap}, f"lets ADA raise p from 0, to {_SAFE_P:g} at most."
    if training.p is None or training.p > _SAFE_P:
        return cap, f"keeps p at {_SAFE_P:g} or less."
    culprits = _LEAKING_TRANSFORMS[figures.leak_kind or ""]
    if not culprits.intersection(recipe.transforms):
        return {}, "changes nothing, since no augmentation of this run does that. Check that these are its images."
    others = [name for name in recipe.transforms if name not in culprits]
    settings = {"--augpipe": spell_augpipe(tuple(others))} if others else {"--aug": "noaug"}
    doubt = f" At a p of {training.p:.2f} a leak is rare, so check that these are the images that it was trained on."
    return settings, f"leaves out the transforms that do that.{doubt if training.p < HARMLESS_P else ''}"


def _stronger_gamma(training: Training, kimg: float) -> str:
    """A given gamma holds for the whole run. Under --batch-start it must also exceed that of the batch at `kimg`."""
    recipe = training.recipe
    step = max((stage.step for stage in recipe.stages if stage.images <= kimg * 1000), default=0)
    return f"{max(_GAMMA_FACTOR * recipe.gamma, 2 * recipe.at_step(step).gamma, training.usual.gamma):.3g}"


_REMEDIES = {"collapse": _against_collapse, "copies": _against_copies, "leak": _against_leak}
