"""The transforms, which bring a picture of any size to the dataset's."""

from dataclasses import dataclass

from PIL import Image

from training.data.images import Colour, covering, middle


@dataclass(frozen=True)
class Shape:
    """A crop, a resize and any padding."""

    transform: str | None
    width: int
    height: int
    resampling: Image.Resampling
    padding: Colour = (0, 0, 0)

    @property
    def size(self) -> tuple[int, int]:
        """The size of the result. center-crop-wide puts its band of rows on a square."""
        return self.width, self.width if self.transform == "center-crop-wide" else self.height

    def apply(self, image: Image.Image) -> Image.Image | None:
        """Returns the image at `size`, or None if center-crop-wide finds it too small."""
        inner = self.width, self.height
        if self.transform == "center-crop":
            image = covering(image, *inner)
        elif self.transform == "center-crop-wide":
            # This distorts the picture, but published datasets were made in this way, and must come out the same.
            rows = self._band(image)
            if image.width < self.width or rows < self.height:
                return None
            image = middle(image, image.width, rows)
        elif self.transform == "pad":
            scale = self._scale(image)
            inner = max(round(scale * image.width), 1), max(round(scale * image.height), 1)
        resized = image.resize(inner, self.resampling)
        if inner == self.size:
            return resized
        result = Image.new("RGBA", self.size, (*self.padding, 0 if image.mode == "RGBA" else 255)).convert(image.mode)
        result.paste(resized, ((result.width - inner[0]) // 2, (result.height - inner[1]) // 2))
        return result

    def enlarges(self, image: Image.Image) -> bool:
        return self.transform != "center-crop-wide" and self._scale(image) > 1

    def stretches(self, image: Image.Image) -> bool:
        rows = self._band(image) if self.transform == "center-crop-wide" else image.height
        return self.transform in (None, "center-crop-wide") and image.width * self.height != rows * self.width

    def _band(self, image: Image.Image) -> int:
        """Returns how many rows center-crop-wide takes."""
        return round(self.width * image.height / image.width)

    def _scale(self, image: Image.Image) -> float:
        return (min if self.transform == "pad" else max)(self.width / image.width, self.height / image.height)
