"""Models that embed texts: transformers, inside the modules of sentence-transformers."""
