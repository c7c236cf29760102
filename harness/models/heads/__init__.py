"""What turns the last hidden states into log-probabilities or values."""
