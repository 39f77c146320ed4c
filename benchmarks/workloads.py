"""The models that are timed."""

from training.recipe import Recipe, RecipeFlags, make_recipe

# By resolution: channel base, largest width and batch. The first two are for the CPU.
SIZES = {32: (1024, 64, 32), 128: (4096, 128, 8), 256: (16384, 512, 8), 512: (32768, 512, 8), 1024: (32768, 512, 4)}
_P = 0.3


def workload(resolution: int) -> Recipe:
    cbase, cmax, batch = SIZES[resolution]
    return make_recipe(RecipeFlags(batch=batch, cbase=cbase, cmax=cmax, aug="fixed", p=_P), resolution, None, False)


def workload_flags(resolution: int) -> list[str]:
    """The same for train.py."""
    cbase, cmax, batch = SIZES[resolution]
    return f"--resolution {resolution} --cbase {cbase} --cmax {cmax} --batch {batch} --aug fixed --p {_P}".split()
