"""The files of a run."""

import json
import tempfile
from pathlib import Path

import lightning

from torchsig.commands.job import Job
from torchsig.commands.runs import Run
from torchsig.data.feature_files import write_table
from torchsig.model.checkpoint import CHECKPOINT_KEY, pack_classifier, write_checkpoint
from torchsig.outputs.paths import parse_output_file
from torchsig.outputs.run_directory import FAST_DEV_RUN_SUBDIRECTORY, SCORE_SUBDIRECTORIES, RunPublisher

# held_out.csv identifies a directory of scores, so that file is removed last.
SCORE_FILES = ("metrics.json", "config.yaml", "report.html", "held_out.csv")


class RunDirectory:
    """The directory of a job's files, which is temporary if the job has no output.

    Replaced files are backed up in ``previous-N``.
    """

    def __init__(self, job: Job) -> None:
        command = job.options.command
        self.job = job
        self.is_temporary = job.output_path is None
        self.path = job.output_path or Path(job.exit_stack.enter_context(tempfile.TemporaryDirectory()))
        if job.data_options.is_fast_dev_run:
            self.path /= FAST_DEV_RUN_SUBDIRECTORY
        if command != "fit" and (self.path / "model.ckpt").exists():
            # Do not overwrite the scores that `fit` stored with model.ckpt.
            self.path /= "val" if command == "validate" else command
        # None selects the working directory, as in Lightning.
        self.log_directory = None if self.is_temporary else self.path
        self.last_checkpoint_path = self.path / "last.ckpt"
        self._owns_last_checkpoint = False
        self._publisher = RunPublisher(self.path)
        job.check_outputs(parse_output_file(self.path / name) for name in self._list_replaced_names())

    def back_up_cluster_checkpoints(self, resume_path: Path | None = None) -> None:
        """Back up the checkpoints from which a new Trainer would resume under SLURM, except ``resume_path``.

        Every fold would otherwise start from the weights of a requeued job, which trained on that fold's test images.
        """

        def back_up_files() -> None:
            for path in list(self.path.glob("hpc_ckpt_*")):
                if resume_path is None or not path.samefile(resume_path):
                    self._publisher.back_up_file(path, keep_original=False)

        self.job.processes.run_on_rank_zero(back_up_files)

    def back_up_checkpoints(self, resume_path: Path | None) -> None:
        """Back up the cluster checkpoints and last.ckpt. last.ckpt is moved, or copied if it is ``resume_path``."""

        def back_up_last_checkpoint() -> bool:
            path = self.last_checkpoint_path
            if not path.exists():
                return True
            is_resumed = resume_path is not None and path.samefile(resume_path)
            self._publisher.back_up_file(path, keep_original=is_resumed)
            return not is_resumed

        self.back_up_cluster_checkpoints(resume_path)
        # After a restart, last.ckpt belongs to the aborted attempt and is overwritten.
        if not self._owns_last_checkpoint:
            self._owns_last_checkpoint = self.job.processes.run_on_rank_zero(back_up_last_checkpoint)

    def publish_run(self, run: Run) -> None:
        """Write the files of ``run`` unless the directory is temporary, and print its summary."""
        processes = self.job.processes
        if self.is_temporary:
            processes.print_lines(repr(run))
            return
        processes.run_on_rank_zero(lambda: self._write_files(run))
        processes.print_lines(repr(run), f"Wrote the report to {self.path / 'report.html'}")

    def _list_replaced_names(self) -> list[str]:
        """Return the file names that this run replaces, primary file first. ``fit`` also replaces stale score files."""
        if self.job.options.command != "fit":
            return list(SCORE_FILES)
        names = ["model.ckpt", *SCORE_FILES]
        for subdirectory in SCORE_SUBDIRECTORIES:
            path = self.path / subdirectory
            if (path / "held_out.csv").exists() and not (path / "model.ckpt").exists():
                names += [f"{subdirectory}/{name}" for name in SCORE_FILES]
        return names

    def _write_files(self, run: Run) -> None:
        with self._publisher.publish_files(self._list_replaced_names()) as directory:
            if run.model:
                # With Lightning's version, a Trainer accepts the file as a `ckpt_path` too.
                contents = {
                    CHECKPOINT_KEY: pack_classifier(run.model),
                    "pytorch-lightning_version": lightning.__version__,
                }
                write_checkpoint(contents, directory / "model.ckpt")
            if (config_text := self.job.options.config_text) is not None:
                (directory / "config.yaml").write_text(config_text, encoding="utf-8")
            scores_text = json.dumps(run.scores, indent=2, ensure_ascii=False)
            (directory / "metrics.json").write_text(scores_text, encoding="utf-8")
            write_table(directory / "held_out.csv", run.held_out_table)
            (directory / "report.html").write_text(run.task.render_report(run.report), encoding="utf-8")
