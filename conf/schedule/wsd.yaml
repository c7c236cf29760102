# Warm up, hold, then fall linearly over the last schedule.decay_fraction.
name: wsd
