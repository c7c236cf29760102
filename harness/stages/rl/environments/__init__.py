"""Running the policy in environments, for training and for evaluation."""
