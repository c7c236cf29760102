"""`harness import`, which converts the config files of other trainers."""
