"""Only the chosen layers and modules train."""

from harness.config.methods import FreezeSettings
from harness.contracts import Method
from harness.methods.selecting import selected_parameters, train_only
from harness.models.policy import Policy


class Freeze(Method):
    settings: FreezeSettings

    def check(self, skeleton: Policy) -> None:
        selected_parameters(self.settings, skeleton)

    def adapt(self, policy: Policy) -> None:
        train_only(policy, selected_parameters(self.settings, policy))
