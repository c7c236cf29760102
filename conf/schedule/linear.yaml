# A straight line down to schedule.min_lr.
name: linear
