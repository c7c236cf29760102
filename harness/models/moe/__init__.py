"""Mixtures of experts: their grouped matmuls, their routers and their load."""
