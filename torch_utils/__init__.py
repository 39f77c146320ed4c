"""Operations with kernels, collectives, and the snapshot container. Internal to the project."""

__all__: list[str] = []
