"""The names of the transforms, and the sets that `--augpipe` offers. Needs no torch."""

from dnnlib.errors import InputError

BLIT = ("xflip", "rotate90", "xint")
GEOMETRY = ("scale", "rotate", "aniso", "xfrac")
COLOUR = ("brightness", "contrast", "lumaflip", "hue", "saturation")

# A transform's place here selects its random draws, so new ones go at the end. Stored files then keep their
# meaning: a transform that a file does not name is off.
TRANSFORMS = (*BLIT, *GEOMETRY, *COLOUR, "imgfilter", "noise", "cutout")

PIPES = {
    "blit": BLIT,
    "geom": GEOMETRY,
    "color": COLOUR,
    "filter": ("imgfilter",),
    "noise": ("noise",),
    "cutout": ("cutout",),
    "bg": (*BLIT, *GEOMETRY),
    "bgc": (*BLIT, *GEOMETRY, *COLOUR),
    "bgcf": (*BLIT, *GEOMETRY, *COLOUR, "imgfilter"),
    "bgcfn": (*BLIT, *GEOMETRY, *COLOUR, "imgfilter", "noise"),
    "bgcfnc": (*BLIT, *GEOMETRY, *COLOUR, "imgfilter", "noise", "cutout"),
}


def parse_augpipe(text: str) -> tuple[str, ...]:
    """Returns the transforms in a comma list of sets and single transforms, in the order in which they are applied."""
    chosen: set[str] = set()
    for word in map(str.strip, text.split(",")):
        if word not in PIPES and word not in TRANSFORMS:
            raise InputError(
                f"--augpipe {text}: '{word}' is unknown. Give a comma list of sets ({', '.join(PIPES)}) "
                f"and single transforms ({', '.join(TRANSFORMS)})."
            )
        chosen.update(PIPES.get(word, [word]))
    return tuple(name for name in TRANSFORMS if name in chosen)


def spell_augpipe(transforms: tuple[str, ...]) -> str:
    """Returns the one spelling of those transforms: a set's name if they are just that set, or else a comma list."""
    return next((name for name, members in PIPES.items() if members == transforms), ",".join(transforms))
