"""The private folder through which the launcher and its ranks talk."""

import os
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from dnnlib.files import atomic_write
from training.jobs.task import Task
from training.launch.failure import Failure


@dataclass(frozen=True)
class Mailbox:
    folder: Path

    @property
    def meeting_file(self) -> Path:
        return self.folder / "meeting"

    def pulse_file(self, rank: int) -> Path:
        return self.folder / f"pulse-{rank}"

    def post_task(self, task: Task) -> None:
        self._post("task", task)

    def task(self) -> Task:
        return self._read("task")

    def post_stage(self, rank: int, stage: Literal["met", "linked"]) -> None:
        self._post(f"stage-{rank}", stage)

    def stage(self, rank: int) -> str | None:
        return self._read(f"stage-{rank}")

    def post_result(self, value: object) -> None:
        self._post("result", value)

    def result(self) -> Any:
        return self._read("result")

    def post_stop(self) -> None:
        """A rank was told to stop, perhaps not by the launcher."""
        self._post("stop", None)

    def was_stopped(self) -> bool:
        return (self.folder / "stop").exists()

    def post_failure(self, failure: Failure) -> None:
        self._post(f"failure-{failure.rank}", failure)

    def failures(self) -> list[Failure]:
        return [self._read(name) for name in os.listdir(self.folder) if name.startswith("failure-")]

    def _post(self, name: str, value: object) -> None:
        with atomic_write(self.folder / name) as file:
            pickle.dump(value, file)

    def _read(self, name: str) -> Any:
        """None until it has been posted."""
        path = self.folder / name
        return pickle.loads(path.read_bytes()) if path.exists() else None
