# harness.settings.composition.launcher_keys turns the keys of this launcher into those of cluster=slurm.
_target_: submitit_slurm
