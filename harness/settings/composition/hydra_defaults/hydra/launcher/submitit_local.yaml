# A sweep runs on this machine, as it does without a launcher.
_target_: submitit_local
