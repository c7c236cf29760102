"""One run, from its settings to a finished folder."""

import logging
from collections import deque
from contextlib import ExitStack, nullcontext, suppress

import torch

from harness.config.settings import Settings
from harness.contracts import Logger
from harness.engines.precision import choose_precision
from harness.engines.ranks import Ranks, joined
from harness.engines.single import Engine
from harness.errors import RunError, UserError
from harness.models.policy import Policy
from harness.models.saving import parameters_to_save, write_model
from harness.storage.files import locked, publishing
from harness.storage.run_folder import RunFolder
from harness.tracking.console import logging_to_file
from harness.tracking.metrics import NoLogger
from harness.training.build import adapted_policy, build_loop
from harness.training.inputs import Inputs, read_inputs
from harness.training.journal import Journal
from harness.training.provenance import describe_environment
from harness.training.resuming import Earlier, find_earlier
from harness.training.stopping import Stop
from harness.training.summary import summary_lines

log = logging.getLogger(__name__)


def train(settings: Settings) -> None:
    """`settings.run.dir` must be set. The folder is not touched until everything has been checked."""
    with joined(settings.engine.device) as ranks:
        train_on(ranks, settings)


def train_on(ranks: Ranks, settings: Settings) -> None:
    folder = RunFolder.of(settings)
    with ExitStack() as held:
        is_new = not ranks.from_leader(lambda: folder.holds_run() and _claim(folder, held))
        earlier = ranks.leader_first(lambda: find_earlier(settings, folder))
        inputs = ranks.leader_first(lambda: _checked_inputs(settings, earlier, ranks))
        if (
            earlier
            and earlier.record.get("status") == "finished"
            and earlier.record["total_steps"] == inputs.total_steps
            and folder.model.exists()
        ):
            log.info("%s has already finished.", folder.path)
            return
        policy = ranks.leader_first(lambda: adapted_policy(inputs))
        if is_new:
            ranks.from_leader(lambda: _claim(folder, held, must_be_new=True))
        if ranks.is_leader:
            held.enter_context(logging_to_file(folder.log_file))
        for line in summary_lines(inputs, policy, ranks):
            log.info(line)
        stop = Stop(ranks)
        held.enter_context(stop.listening())
        logger = _open_journal(inputs, policy, earlier, ranks)
        try:
            _train_and_save(inputs, policy, ranks, stop, earlier, logger)
        except BaseException as error:
            log.debug("The run ended early.", exc_info=error)
            with suppress(RunError):  # a full disk must not hide what went wrong first
                logger.close(error)
            raise
        logger.close(None)


def _claim(folder: RunFolder, held: ExitStack, *, must_be_new: bool = False) -> bool:
    try:
        held.enter_context(locked(folder.lock_file, wait=False))
        if must_be_new and folder.holds_run():
            raise BlockingIOError
    except BlockingIOError:
        raise UserError(f"Another process is using run.dir={folder.path}. Wait for it, or name another.") from None
    except RunError as error:
        raise UserError(f"run.dir: {error} Name a folder that you can write to.") from None
    return True


def _checked_inputs(settings: Settings, earlier: Earlier | None, ranks: Ranks) -> Inputs:
    if earlier:
        settings = earlier.carry_over(settings)
    settings = settings.changed("train", precision=choose_precision(settings.train.precision, ranks.device).name)
    if earlier:
        earlier.check_settings(settings)
    inputs = read_inputs(settings)
    if earlier:
        earlier.check_inputs(inputs.describe())
    return inputs


def _open_journal(inputs: Inputs, policy: Policy, earlier: Earlier | None, ranks: Ranks) -> Logger:
    if not ranks.is_leader:
        return NoLogger()
    if earlier and earlier.checkpoint:
        log.info("Resuming from %s.", earlier.checkpoint.folder)
    parameters = {
        "trainable": sum(parameter.numel() for _, parameter in policy.trainable_parameters()),
        "total": sum(parameter.numel() for parameter in policy.parameters()),
    }
    facts = inputs.describe() | {"parameters": parameters} | describe_environment(ranks)
    return Journal(inputs.settings, facts, earlier)


def _train_and_save(
    inputs: Inputs, policy: Policy, ranks: Ranks, stop: Stop, earlier: Earlier | None, logger: Logger
) -> None:
    try:
        loop = build_loop(inputs, policy, ranks, stop, earlier.checkpoint if earlier else None)
        with nullcontext() if inputs.settings.stage.allows_dropout else policy.without_dropout():
            loop.run(logger)
    except torch.OutOfMemoryError as error:
        raise RunError(
            "The device ran out of memory. Lower train.micro_batch_tokens or data.max_length, or set "
            "train.gradient_checkpointing=true."
        ) from error
    _save_model(loop.executor.engine, RunFolder.of(inputs.settings))


def _save_model(engine: Engine, folder: RunFolder) -> None:
    if engine.ranks.is_leader:
        with publishing(folder.model) as draft:
            write_model(engine.policy, engine.gather_weights, draft, folder.model)
    else:
        for names in parameters_to_save(engine.policy):
            deque(engine.gather_weights(names), maxlen=0)  # take part in the gathering
    engine.ranks.gather(None)
