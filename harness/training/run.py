"""One training run, from its settings to a finished run folder."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress

from harness.core.errors import Pruned, RunError, UserError
from harness.core.logger import PruneCallback
from harness.distributed.context import DistContext, init_distributed
from harness.distributed.devices import check_gpus_are_usable
from harness.engines.determinism import deterministic_algorithms
from harness.engines.precision import allow_tf32, choose_precision
from harness.execution.vllm.setup import check_server_can_start
from harness.settings.aggregate import Settings
from harness.settings.compatibility import check_compatibility
from harness.storage.atomic import file_lock
from harness.storage.cache import clean_cache_temp_files, get_cache_root
from harness.storage.run_folder import RunFolder
from harness.tracking.console import log_to_file
from harness.training.callbacks.run_recorder import RunRecorder
from harness.training.failures import explain_out_of_memory, propagate_rank_errors
from harness.training.saving.earlier_results import keep_earlier_result
from harness.training.saving.final_model import write_final_model
from harness.training.setup.build import build_trainer
from harness.training.setup.prepare_model import PreparedModel, prepare_model
from harness.training.setup.recording import open_recorder
from harness.training.setup.resume import ResumeState, find_resume_state
from harness.training.setup.run_spec import RunSpec, load_run_spec
from harness.training.setup.summary import describe_idle_gpus, format_summary
from harness.training.signals import SignalHandler

log = logging.getLogger(__name__)

FitToDevices = Callable[[RunSpec, DistContext], RunSpec]
"""Fills in the settings that depend on how much memory the devices have."""


def train(settings: Settings, should_prune: PruneCallback | None = None, fit: FitToDevices | None = None) -> None:
    """Joins the other ranks and trains. `settings.run.dir` must be set."""
    with init_distributed(settings.engine.device, settings.engine.processes) as ranks:
        # Ranks that were started separately have each made up a name for a new folder.
        run_dir = ranks.gather(settings.run.dir)[0]
        train_on_rank(ranks, settings.changed("run", dir=run_dir), should_prune, fit)


def train_on_rank(
    ranks: DistContext, settings: Settings, should_prune: PruneCallback | None = None, fit: FitToDevices | None = None
) -> None:
    """Does one rank's part of a run. The run folder is not changed until everything has been checked."""
    folder = settings.run.folder
    ranks = ranks.with_context_parallel(settings.engine.cp_size).sharing_gpu(settings.cluster.count_runs_on_gpu())
    with ExitStack() as stack:
        is_new = ranks.run_on_main(lambda: not folder.holds_run())
        if not is_new:
            ranks.run_on_main(lambda: _lock_folder(folder, stack, must_be_new=False))
        ranks.run_on_main(lambda: clean_cache_temp_files(get_cache_root(settings.data.cache_dir)))
        resumed = ranks.main_process_first(lambda: find_resume_state(settings, folder))
        if len(set(ranks.gather(resumed.step if resumed else None))) > 1:
            raise UserError(f"The ranks see different things in run.dir={folder.path}. Put it on a shared disk.")
        spec = ranks.main_process_first(lambda: _load_checked_spec(settings, resumed, ranks))
        if resumed and resumed.has_finished(spec.total_steps):
            ranks.run_on_main(folder.repair)
            log.info("%s", resumed.describe_finished())
            return
        ranks.run_on_main(lambda: check_server_can_start(settings.sampler, spec.meta_model))
        allow_tf32(settings.train.tf32, ranks.device)
        stack.enter_context(deterministic_algorithms(settings.train.deterministic))
        prepared = prepare_model(fit(spec, ranks) if fit else spec, ranks, resumed.checkpoint if resumed else None)
        if is_new:
            ranks.run_on_main(lambda: _lock_folder(folder, stack, must_be_new=True))
        _train_and_save(prepared, resumed, should_prune)


def _train_and_save(prepared: PreparedModel, resumed: ResumeState | None, should_prune: PruneCallback | None) -> None:
    settings = prepared.spec.settings
    signals = SignalHandler(prepared.ranks)
    checkpoint = resumed.checkpoint if resumed else None
    allows_dropout = settings.stage.requirements().allows_dropout
    with suppress(Pruned), signals.listening(), _record_run(prepared, resumed) as recorder, explain_out_of_memory():
        trainer = build_trainer(prepared, signals, checkpoint, recorder=recorder, should_prune=should_prune)
        if recorder:
            recorder.update_record({"forward_path": trainer.runtime.forward_path.describe()})
        with closing(trainer.runtime), nullcontext() if allows_dropout else prepared.policy.without_dropout():
            trainer.train()
        write_final_model(trainer.runtime.engine, settings.run.folder, settings.to_dict(), prepared.spec.cache)


def _lock_folder(folder: RunFolder, stack: ExitStack, *, must_be_new: bool) -> None:
    """Locks the run folder until the stack closes."""
    in_use = UserError(f"Another process is using run.dir={folder.path}. Wait for it, or name another.")
    try:
        stack.enter_context(file_lock(folder.lock_file, wait=False))
    except BlockingIOError:
        raise in_use from None
    except RunError as error:
        raise UserError(f"run.dir: {error} Name a folder that you can write to.") from None
    if must_be_new and folder.holds_run():
        raise in_use


def _load_checked_spec(settings: Settings, resumed: ResumeState | None, ranks: DistContext) -> RunSpec:
    if resumed:
        settings = resumed.inherit_resolved_values(settings)
    settings = settings.changed("train", precision=choose_precision(settings.train.precision, ranks.device).name)
    # Only now are the precision and the number of ranks known.
    check_compatibility(settings.changed("engine", processes=ranks.world_size))
    check_gpus_are_usable(ranks.device, settings.engine.device, settings.cluster)
    if not resumed:
        return load_run_spec(settings)
    spec = load_run_spec(settings, resumed.check_settings, resumes=True)
    resumed.check_inputs(spec.describe())
    return spec


@contextmanager
def _record_run(prepared: PreparedModel, resumed: ResumeState | None) -> Iterator[RunRecorder | None]:
    """Opens the recorder on rank 0, and records how the run ends, whichever rank fails."""
    ranks = prepared.ranks
    settings = prepared.spec.settings
    folder = settings.run.folder
    with log_to_file(folder.log_file) if ranks.is_main else nullcontext():
        for line in format_summary(prepared, resumed):
            log.info(line)
        if warning := describe_idle_gpus(prepared.spec, ranks):
            log.warning(warning)
        recorder = None
        if ranks.is_main:
            keep_earlier_result(folder, prepared.spec.total_steps, is_damaged=bool(resumed and resumed.damage))
            recorder = open_recorder(settings, prepared.describe(), resumed)

        def record_end(error: BaseException | None) -> None:
            if recorder:
                recorder.close(error)

        try:
            with propagate_rank_errors(ranks, record_end):
                yield recorder
        except BaseException as error:
            log.debug("The run ended early.", exc_info=error)
            with suppress(RunError):  # a full disk must not hide what went wrong first
                record_end(error)
            if getattr(error, "on_all_ranks", False):
                ranks.barrier()  # once any rank exits, SLURM kills rank 0
            raise
        record_end(None)
