"""Taking over a LoRA adapter that a plug-in attached, and checking that everything which trains can be saved."""

import peft
from peft import PeftModel

from harness.core.errors import UserError
from harness.models.adapters.constants import BASE_CHANGING_INITS
from harness.models.adapters.weight_deltas import attach_adapter
from harness.models.io.writing.parameters import find_unsaved_parameters
from harness.models.policy import Policy


def register_injected_adapter(policy: Policy) -> None:
    """Makes a LoRA adapter that a plug-in attached through PEFT the policy's own, so that it is saved as an adapter."""
    if isinstance(policy.lm, PeftModel):
        policy.lm = policy.lm.get_base_model()
    configs = getattr(policy.lm, "peft_config", {})
    if policy.adapter or list(configs) != ["default"] or not _is_plain_lora(configs["default"]):
        return
    # PEFT makes its wrapper only together with new layers. Those are then replaced by the plug-in's.
    children = {module: dict(module._modules) for module in policy.lm.modules()}
    parameters = {module: dict(module._parameters) for module in policy.lm.modules()}
    trains = {parameter: parameter.requires_grad for parameter in policy.parameters()}
    config = configs["default"]
    config.task_type = policy.peft_task
    del policy.lm.peft_config
    attach_adapter(policy, config)
    for module in children:
        module._modules.update(children[module])
        module._parameters.update(parameters[module])
    for parameter, requires_grad in trains.items():
        parameter.requires_grad_(requires_grad)


def _is_plain_lora(config: peft.PeftConfig) -> bool:
    """Some initialisations rewrite the base, which an adapter's files then do not describe."""
    return type(config) is peft.LoraConfig and not str(config.init_lora_weights).lower().startswith(BASE_CHANGING_INITS)


def check_all_is_saved(policy: Policy, method: str) -> None:
    """Raises `UserError` if the run's result would lack a tensor that trains."""
    unsaved = find_unsaved_parameters(policy)
    if not unsaved:
        return
    fix = "Put it inside policy.lm."
    if unsaved[0].startswith("lm."):
        fix = "Beside an adapter, list its module in the adapter's modules_to_save, or freeze it."
    raise UserError(f"method={method} trains {unsaved[0]}, which model/ could not hold. {fix}")
