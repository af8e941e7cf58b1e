"""A log directory for TensorBoard, with a folder for each run."""

import re
import shlex
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from ...display import markdown
from ...results.files import save
from .runs import PAGE, TrackerExport, TrackerRun


def write(export: TrackerExport, target: str) -> int:
    """Returns how many launches were new, or had changed."""
    root, written = Path(target).absolute(), 0
    root.mkdir(parents=True, exist_ok=True)
    there = {own.name.rpartition(" ")[2]: own for own in root.glob("*/*/")}
    homes = {key: own.parent for key, own in there.items()}
    home = export.earlier_overview(homes) or root / _folder_name(export.overview)
    home.mkdir(exist_ok=True)
    for run in export.launches:
        folder = there.get(run.key, home / _folder_name(run))
        if not any(folder.glob(f"*.{run.version}")):
            folder.mkdir(exist_ok=True)
            with TemporaryDirectory() as scratch:
                file = _write_events(run, scratch)
                for old in folder.glob("events.out.tfevents.*"):
                    old.unlink()
                # Only a whole file has the version in its name.
                Path(shutil.move(file, folder)).rename(folder / f"{file.name}.{run.version}")
            written += 1
    save(home / PAGE, export.page)
    return written


def how_to_open(target: str) -> str:
    return f"tensorboard --logdir={shlex.quote(target)}"


def _folder_name(run: TrackerRun) -> str:
    """TensorBoard shows it as the run's name."""
    name = re.sub(r"[^\w=+#. -]", "_", run.name, flags=re.ASCII).lstrip(".")
    return f"{name if len(name) <= 200 else f'{name[:150]}...{name[-47:]}'} {run.key}"


def _write_events(run: TrackerRun, folder: str) -> Path:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb
    from tensorboard.plugins.text.summary_v2 import text_pb
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    def scalars(values: dict[str, float]) -> Summary:
        return Summary(value=[Summary.Value(tag=tag, simple_value=v) for tag, v in values.items()])

    rows = ([markdown.text(name), markdown.text(own)] for name, own in run.tags.items())
    about = {name: run.tags[name] for name in ("status", "marks") if name in run.tags}
    summaries = [
        (0, hparams_pb(run.typed_parameters | about, run.key, run.started_s)),
        (0, text_pb("record", markdown.table(["Field", "Value"], rows))),
        (0, scalars(dict(run.metrics))),
        *((step, scalars(values)) for step, values in enumerate(run.steps())),
    ]
    writer = EventFileWriter(folder)
    try:
        for step, summary in summaries:
            writer.add_event(Event(wall_time=run.started_s, step=step, summary=summary))
    finally:
        writer.close()
    (file,) = Path(folder).iterdir()
    return file
