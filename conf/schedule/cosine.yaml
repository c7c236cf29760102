# Half a cosine down to schedule.min_lr.
name: cosine
