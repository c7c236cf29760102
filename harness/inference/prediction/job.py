"""Runs `harness predict` on this process's rank."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from harness.core.errors import UserError
from harness.core.sampler import SamplingSpec
from harness.core.settings.sampler import VllmSettings
from harness.data.chat.renderer import Renderer
from harness.data.chat.template import TemplateDropsContentError
from harness.data.images.validation import ImageValidator
from harness.data.io.readers import read_rows
from harness.data.rows import BadRowError
from harness.data.sampling.batching import batched
from harness.data.settings import PROMPT_KEYS, SourceSettings
from harness.data.sources.resolve import resolve_files
from harness.distributed.context import DistContext, init_distributed
from harness.distributed.devices import check_gpus_are_usable
from harness.engines.base import Engine
from harness.execution.aux_models import build_frozen_engine
from harness.execution.executor import Executor, get_token_budget
from harness.execution.generation.local_sampler import LocalSampler
from harness.execution.vllm.sampler import SamplingJob
from harness.execution.vllm.setup import build_server_sampler, check_server_can_start
from harness.inference.engine_choice import choose_engine_by_size
from harness.inference.prediction.output_file import PredictionFile
from harness.inference.prediction.predictors import (
    CompletionPredictor,
    EmbeddingPredictor,
    Predictor,
    PreparedRow,
    ScorePredictor,
)
from harness.inference.prediction.rows import ConversationReader, JsonRow
from harness.inference.trained_model import TrainedModel
from harness.models.packing.capabilities import choose_forward_path
from harness.models.policy import Policy
from harness.settings.aggregate import Settings
from harness.storage.cache import cached_file_hash, get_cache_root, hash_json
from harness.storage.mmap_offload import keep_in_memory, to_mmap
from harness.training.failures import explain_out_of_memory
from harness.training.saving.final_model import make_probe_runner

log = logging.getLogger(__name__)

BATCHES_PER_WRITE = 4
"""The sampler's batches between two writes. With several, it has prompts to refill its rows from."""
NO_LIMIT = 2**31


def predict(settings: Settings, out: str, model: Mapping[str, Any], sampling: Mapping[str, Any], seed: int) -> None:
    """`model` has the arguments of `TrainedModel.open`, and `sampling` the fields of a `SamplingSpec`."""
    cache = get_cache_root(settings.data.cache_dir)
    with ExitStack() as held, explain_out_of_memory():
        ranks = held.enter_context(init_distributed(settings.engine.device, settings.engine.processes))
        check_gpus_are_usable(ranks.device, settings.engine.device, settings.cluster)
        trained = ranks.main_process_first(lambda: TrainedModel.open(**model))
        meta_model = ranks.main_process_first(trained.load_meta_model)
        source = _with_prompt_keys_of_run(settings.data, trained)
        resolved = ranks.main_process_first(lambda: resolve_files(source, "train", cache))
        assert resolved
        validator = ImageValidator(source.image_folder, cache / "images") if meta_model.is_vlm else None
        reader = ConversationReader(source, validator)
        spec = SamplingSpec(**sampling)
        predictor = _choose_predictor(meta_model, reader, spec, seed)
        if isinstance(settings.sampler, VllmSettings) and not isinstance(predictor, CompletionPredictor):
            raise UserError(f"{meta_model.source.base.name} samples nothing. Remove sampler=vllm.")
        ranks.run_on_main(lambda: check_server_can_start(settings.sampler, meta_model))

        def read() -> Iterator[PreparedRow]:
            return islice(_prepare_rows(predictor, resolved.files, source, meta_model), source.max_examples)

        lengths = ranks.run_on_main(
            lambda: [row.length for row in read()]
        )  # a bad row is found before the weights load
        if not lengths:
            raise UserError(f"{resolved.name} has no rows.")
        inputs = [cached_file_hash(file, cache) for file in resolved.files], source.model_dump(mode="json")
        job = hash_json(trained.source.fingerprint(cache), inputs, spec._replace(batch_size=0), seed)
        output = PredictionFile(Path(out), job)
        done = ranks.run_on_main(lambda: held.enter_context(output.open()))
        executor = _build_executor(settings, trained, meta_model, ranks, reader, max(lengths))
        size = BATCHES_PER_WRITE * ranks.world_size * max(1, spec.batch_size // spec.completions_per_prompt)
        server = build_server_sampler(settings.sampler, executor, SamplingJob(out, max(lengths), None, cache))
        if server:
            held.callback(server.close)
        sampler = server or LocalSampler(executor.engine, executor.collator, spec.batch_size)
        batches = batched(islice(read(), done, None), size)
        _write_all(
            partial(predictor.predict, executor=executor, sampler=sampler), ranks, batches, output, (done, len(lengths))
        )
        log.info("Wrote the predictions for %s rows to %s.", f"{len(lengths):,}", out)


def _write_all(
    predict_rows: Callable[[Sequence[PreparedRow]], list[JsonRow]],
    ranks: DistContext,
    batches: Iterable[Sequence[PreparedRow]],
    output: PredictionFile,
    done_and_total: tuple[int, int],
) -> None:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), disable=not ranks.is_main) as progress:
        bar = progress.add_task("Rows", completed=done_and_total[0], total=done_and_total[1])
        for rows in batches:
            ranks.run_on_main(partial(output.append, predict_rows(rows), rows[-1].number + 1))
            progress.advance(bar, len(rows))
    ranks.run_on_main(output.finish)


def _with_prompt_keys_of_run(source: SourceSettings, trained: TrainedModel) -> SourceSettings:
    """The model gets its prompts as in training, except for the keys that the command sets."""
    stored = trained.config.get("data", {})
    return source.with_values({key: stored[key] for key in set(PROMPT_KEYS) - source.model_fields_set if key in stored})


def _choose_predictor(meta_model: Policy, reader: ConversationReader, spec: SamplingSpec, seed: int) -> Predictor:
    if meta_model.source.embedding or meta_model.is_reward_model:
        if spec.completions_per_prompt > 1 or spec.top_k != 1:
            raise UserError(f"{meta_model.source.base.name} samples nothing. Remove the sampling options.")
    elif not meta_model.can_decode():
        raise UserError("harness predict samples with a KV cache, which this model lacks.")
    if meta_model.source.embedding:
        return EmbeddingPredictor(reader.settings)
    renderer = Renderer(meta_model.tokenizer, NO_LIMIT, meta_model.tiler)
    if meta_model.is_reward_model:
        return ScorePredictor(reader, renderer)
    return CompletionPredictor(reader, renderer, spec, seed)


def _prepare_rows(
    predictor: Predictor, files: Sequence[Path], source: SourceSettings, meta_model: Policy
) -> Iterator[PreparedRow]:
    rows = chain.from_iterable(read_rows(file, source, warn=lambda warning: None) for file in files)
    for number, row in enumerate(rows):
        try:
            prepared = predictor.prepare(number, row)
        except BadRowError as error:
            raise UserError(error.at(row.location)) from None
        except TemplateDropsContentError as error:
            raise UserError(f"{row.location}: {error}") from None
        if prepared.length and prepared.length > (limit := meta_model.max_positions or NO_LIMIT):
            raise UserError(
                f"{row.location}: the row may reach {prepared.length:,} tokens, and the model takes {limit:,}. "
                "Shorten it, or lower --max-new-tokens."
            )
        yield prepared


def _build_executor(
    settings: Settings,
    trained: TrainedModel,
    meta_model: Policy,
    ranks: DistContext,
    reader: ConversationReader,
    max_length: int,
) -> Executor:
    precision = trained.choose_precision(ranks.device, settings.train.precision)
    like: Engine = choose_engine_by_size(settings.engine, trained, meta_model, precision, ranks).build(ranks, precision)
    cache = get_cache_root(settings.data.cache_dir)
    offload = partial(to_mmap, cache=cache) if ranks.world_size > 1 else keep_in_memory
    policy = ranks.main_process_first(lambda: trained.load_on_cpu(offload, quantizing_on=ranks.device))
    engine = build_frozen_engine(policy, like)
    if trained.probe:
        trained.compare(policy, make_probe_runner(engine))
    policy.input_embedder.set_image_source(reader.images.__getitem__)
    path = choose_forward_path(
        policy,
        lambda collator, examples: Executor(engine, collator, 0).run_micro_batch(examples),
        ranks.gather,
        fast_path=settings.model.fast_path and not meta_model.source.embedding,
        max_length=max_length,
        in_fp32=precision.compute == torch.float32,
        allows_dropout=False,
        sharding=engine.sharding,
        device=ranks.device,
    )
    budget = get_token_budget(settings.train.micro_batch_tokens, 0, on_cpu=ranks.device.type == "cpu")
    return Executor(engine, path.collator, budget)
