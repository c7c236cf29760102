"""Distillation: the mean divergence from a teacher's distribution, over the supervised tokens of a step."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from harness.core.sampler import Sample
from harness.core.stage import Stage
from harness.core.types import AuxInput, Example, Outputs, Terms, Tokens, Update, Wants
from harness.data.tokenization.context import add_context, get_prompt
from harness.models.packing.segments import to_device
from harness.stages.distill.divergences import CrossEntropy, Divergence
from harness.stages.distill.settings import DistillSettings

SAMPLES_SHOWN = 8


class DistillStage(Stage):
    """Minimises a divergence from the teacher, on the data's completions or on the student's own."""

    settings: DistillSettings

    def objective(self, batch: Sequence[Example]) -> Update:
        settings = self.settings
        is_sampled = self._choose_sampled(len(batch))
        prompts = [example for example, chosen in zip(batch, is_sampled, strict=True) if chosen]
        fixed = [example for example, chosen in zip(batch, is_sampled, strict=True) if not chosen]
        examples = [self._with_teacher(example, add_context(example), is_data=True) for example in fixed]
        examples += self._sample(prompts) if prompts else []
        distilled = sum(example.target_count for example in examples)
        if settings.sft_weight:  # the data's completions of the sampled examples count for the cross-entropy alone
            examples += [replace(example, fields={"is_data": True}) for example in prompts]
        count = sum(example.target_count for example in examples)
        # The loss adds two means over different tokens, and the executor takes one mean over all of them.
        from_data = sum(example.target_count for example in batch)
        weights = (count / distilled, settings.sft_weight and settings.sft_weight * count / from_data)
        return Update(examples, functools.partial(self._compute_terms, *weights), count, wants=self._wants)

    @functools.cached_property
    def _wants(self) -> Wants:
        settings = self.settings
        divergence = Divergence(settings.divergence, settings.beta, settings.top_k)
        cross_entropy = [CrossEntropy(settings.temperature)] if settings.temperature != 1 else []
        wants = Wants(temperature=settings.temperature)
        if settings.sft_weight:
            return wants._replace(token_functions=[divergence, *cross_entropy])
        return wants._replace(token_functions=[divergence], token_metrics=cross_entropy, gradient_of="divergence")

    def _choose_sampled(self, count: int) -> np.ndarray:
        """Chooses that fraction of the examples, rounded up or down at random so that it holds on average."""
        random = self.services.random
        return random.permutation(count) < int(self.settings.on_policy * count + random.random())

    def _with_teacher(self, example: Example, seen: tuple[Tokens, ...], *, is_data: bool) -> Example:
        teacher = AuxInput(self.settings.get_teacher_name(example.source), seen)
        return replace(example, fields={"is_data": is_data}, aux_input=teacher)

    def _sample(self, rows: Sequence[Example]) -> list[Example]:
        """Returns the examples with a sampled completion in place of the data's last one."""
        prompts = list(map(get_prompt, rows))
        samples = [sample for (sample,) in self.services.generate([prompt.sequences[0].ids for prompt in prompts])]
        self._log_samples(prompts, samples)
        examples = []
        for prompt, sample in zip(prompts, samples, strict=True):
            (own,), (seen,) = prompt.sequences, add_context(prompt)
            completed = replace(prompt, sequences=(_complete(own, sample),))
            examples.append(self._with_teacher(completed, (_complete(seen, sample),), is_data=False))
        return examples

    def _log_samples(self, prompts: Sequence[Example], samples: Sequence[Sample]) -> None:
        services = self.services
        is_cut_off = [sample.finish_reason == "length" for sample in samples]
        services.report({"reply_length": [len(sample.ids) for sample in samples], "cut_off": is_cut_off})
        if services.role != "train" or services.step == 1 or services.step % self.settings.sample_every == 0:
            shown = list(zip(prompts, samples, strict=True))[:SAMPLES_SHOWN]
            services.show(
                [{"prompt": self._decode(p.sequences[0].ids), "reply": self._decode(s.ids)} for p, s in shown]
            )

    def _decode(self, ids: np.ndarray) -> str:
        return str(self.services.tokenizer.decode(ids[ids >= 0].tolist(), skip_special_tokens=True))  # without images

    def _compute_terms(
        self, divergence_weight: float, sft_weight: float, examples: Sequence[Example], outputs: Outputs
    ) -> Terms:
        divergence = outputs["divergence"]
        cross_entropy = outputs.get("cross_entropy", -outputs["token_log_probs"])
        terms = {"divergence": divergence, "cross_entropy": cross_entropy, "agreement": outputs["agreement"]}
        if not sft_weight:
            return {"loss": divergence, **terms}
        counts = [example.target_count for example in examples]
        is_data = np.repeat([example.fields["is_data"] for example in examples], counts)
        is_distilled = np.repeat([example.aux_input is not None for example in examples], counts)
        from_data, distilled = (to_device(np.flatnonzero(each), divergence.device) for each in (is_data, is_distilled))
        sft_loss = cross_entropy[from_data]
        loss = torch.index_add(divergence_weight * divergence, 0, from_data, sft_loss, alpha=sft_weight)
        return {"loss": loss, **{name: values[distilled] for name, values in terms.items()}, "sft_loss": sft_loss}


def _complete(prompt: Tokens, sample: Sample) -> Tokens:
    ids = np.concatenate([prompt.ids, sample.ids])
    return Tokens(ids, np.arange(len(ids)) >= len(prompt.ids))
