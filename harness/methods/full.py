"""Every weight trains."""

from harness.contracts import Method
from harness.models.policy import Policy


class Full(Method):
    def adapt(self, policy: Policy) -> None:
        policy.requires_grad_(True)
