"""Send a run's metrics to a tracker, from a process that follows metrics.jsonl.

Apart from training, a client can neither crash it, hold it up, nor draw from its random numbers.
A tracker is a file in `trackers/` with a class `Tracker`. Imports no torch.
"""

import contextlib
import importlib
import json
import logging
import select
import subprocess
import sys
from pathlib import Path

import yaml

from config import TrackerConfig
from engine.folder.run_dir import PROJECT
from engine.settings.parsing import flatten
from utils.files import write_atomically
from utils.runs.signals import shield_children
from utils.storage.shared_disks import take_turns

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LOOKS, SECONDS_TO_FINISH = 1, 20


def list_trackers() -> list[str]:
    return sorted(file.stem for file in PROJECT.glob("utils/trackers/[a-z]*.py"))


class TrackerProcess:
    def __init__(self, settings: TrackerConfig, run_dir: Path) -> None:
        name, project = settings.name, settings.project
        self.name, self.log_file, self.has_failed = name, run_dir / "tracker.log", False
        self.state_file = run_dir / f"{name}.json"
        start = f"import sys; sys.path[0] = {str(PROJECT.absolute())!r}; import {__name__} as t; "
        command = [sys.executable, "-c", f"{start}t.follow(*sys.argv[1:])", name, project, run_dir]
        with self.log_file.open("ab") as output, shield_children():
            self.process = subprocess.Popen(
                list(map(str, command)), stdin=subprocess.PIPE, stdout=output, stderr=output
            )

    def check(self) -> None:
        if self.process.poll() and not self.has_failed:
            self.has_failed = True
            log.warning("%s has failed, and training goes on. See %s", self.name, self.log_file)

    def close(self, failed: bool, patient: bool = False) -> None:
        """What it has not sent by then, it sends at the run's next start, even if it is done.

        If `patient`, it gets more time for as long as it gets on with the rows.
        """
        word, sent = b"-" if failed else b"+", None
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.communicate(word, SECONDS_TO_FINISH)
                break
            word, before, sent = b"", sent, self.state_file.exists() and self.state_file.read_text()
            if sent == before or not patient:
                break
        self.process.kill()
        self.process.wait()
        self.check()


def catch_up(settings: TrackerConfig, run_dir: Path) -> None:
    log.info("Sending %s what it has missed", settings.name)
    TrackerProcess(settings, run_dir).close(failed=False, patient=True)


def follow(name: str, project: str, folder: str) -> None:
    """Until a word comes on stdin, or its end, which tells that training was killed."""
    run_dir, state_file = Path(folder), Path(folder, f"{name}.json")
    settings = flatten(yaml.safe_load((run_dir / "config.yaml").read_bytes()))
    with take_turns(run_dir / ".tracker.lock"), (run_dir / "metrics.jsonl").open("rb") as rows:
        state = json.loads(state_file.read_text()) if state_file.exists() else {}
        module = importlib.import_module(f"utils.trackers.{name}")
        tracker = module.Tracker(project, run_dir, settings, state.get("id"))
        if tracker.id != state.get("id"):  # a store that has yet to hear of this run
            state = {"id": tracker.id, "step": -1}
        is_over, unfinished = False, b""
        write_atomically(state_file, json.dumps(state))
        while not is_over:
            is_over = bool(select.select([sys.stdin], [], [], SECONDS_BETWEEN_LOOKS)[0])
            for line in rows:
                if not (unfinished := unfinished + line).endswith(b"\n"):
                    break
                row, unfinished = json.loads(unfinished), b""
                if (step := row.pop("step")) > state["step"]:  # a resume makes some steps again
                    tracker.log(step, {k: value for k, value in row.items() if value is not None})
                    state["step"] = step
                    write_atomically(state_file, json.dumps(state))
        tracker.finish(failed=sys.stdin.read(1) != "+")
