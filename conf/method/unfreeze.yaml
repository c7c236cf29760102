# The layers are frozen for an epoch, and then join in at a lower rate.
name: unfreeze
