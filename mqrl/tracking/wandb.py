"""A run in Weights & Biases.

W&B's own step must rise, while a score comes after later training steps. So each row has its env steps as a
value, and all charts are drawn against that.
"""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mqrl.config.sections import WandbSettings
from mqrl.run.stored.events import Row
from mqrl.tracking.loop import RunState

os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
os.environ.pop("WANDB_SERVICE", None)  # that of a script which uses W&B itself, and may close it at any time

import wandb

STEPS, SENT = "env_steps", "mqrl_sent_"  # a metric, and a prefix of metrics


class WandbTracker:
    """A `Tracker`. Online it resumes the run, whose summary says how far it has come.

    W&B cannot resume offline. There, each start writes the whole run anew, in place of its earlier folder.
    """

    def __init__(self, settings: WandbSettings, name: str, identity: str) -> None:
        # What W&B would find out by itself is about this process, and not about the training.
        quiet = wandb.Settings(
            silent=True, console="off", save_code=False,
            x_disable_meta=True, x_disable_stats=True, x_disable_machine_info=True, x_save_requirements=False,
        )  # fmt: skip
        offline = (settings.mode or wandb.setup().settings.mode) in ("offline", "dryrun")
        self._run = run = wandb.init(
            id=identity, name=name, resume=None if offline else "allow", settings=quiet,
            project=settings.project, entity=settings.entity, group=settings.group,
            tags=settings.tags or None, mode=settings.mode,
        )  # fmt: skip
        run.define_metric("*", step_metric=STEPS)
        for metric in (STEPS, f"{SENT}*"):
            run.define_metric(metric, hidden=True)
        folder = Path(run.dir).parent
        for earlier in set(folder.parent.glob(f"offline-run-*-{identity}*")) - {folder} if offline else ():
            shutil.rmtree(earlier)
        self.place = str(folder) if offline or run.disabled else str(run.url)
        summary = dict(run.summary)
        self.sent = {k.removeprefix(SENT): int(v) for k, v in summary.items() if k.startswith(SENT)}

    def configure(self, table: dict[str, Any]) -> None:
        self._run.config.update(table, allow_val_change=True)

    def send(self, role: str, rows: Sequence[Row]) -> None:
        for row in rows:
            self._run.log(
                {**row["scalars"], STEPS: row["step"], SENT + role: row["step"], "_timestamp": row["time"]}
            )

    def close(self, state: RunState) -> None:
        self._run.finish(exit_code=int(state == "running"))
        wandb.teardown()


open_tracker = WandbTracker
