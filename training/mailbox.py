"""The private folder through which the launcher and its ranks talk."""

import os
import pickle
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from dnnlib.files import atomic_write
from training.job import Job


class Failure(NamedTuple):
    text: str
    bad_input: bool
    time: float


@dataclass(frozen=True)
class Mailbox:
    folder: Path

    @property
    def meeting_file(self) -> Path:
        return self.folder / "meeting"

    def post_job(self, job: Job) -> None:
        self._post("job", job)

    def job(self) -> Job:
        return self._read("job")

    def post_run_folder(self, path: Path) -> None:
        self._post("run-folder", path)

    def run_folder(self) -> Path | None:
        return self._read("run-folder") if (self.folder / "run-folder").exists() else None

    def post_stage(self, rank: int, stage: Literal["met", "linked"]) -> None:
        self._post(f"stage-{rank}", stage)

    def stage(self, rank: int) -> str | None:
        return self._read(f"stage-{rank}") if (self.folder / f"stage-{rank}").exists() else None

    def post_result(self, value: object) -> None:
        self._post("result", value)

    def result(self) -> Any:
        return self._read("result")

    def post_stop(self) -> None:
        """A rank was told to stop, perhaps not by the launcher."""
        self._post("stop", None)

    def was_stopped(self) -> bool:
        return (self.folder / "stop").exists()

    def post_failure(self, rank: int, text: str, bad_input: bool) -> None:
        self._post(f"failure-{rank}", Failure(text, bad_input, time.monotonic()))

    def failures(self) -> dict[int, Failure]:
        names = (name for name in os.listdir(self.folder) if name.startswith("failure-"))
        return {int(name.removeprefix("failure-")): self._read(name) for name in names}

    def _post(self, name: str, value: object) -> None:
        with atomic_write(self.folder / name) as file:
            pickle.dump(value, file)

    def _read(self, name: str) -> Any:
        return pickle.loads((self.folder / name).read_bytes())
