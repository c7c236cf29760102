# Times schedule.gamma at every step.
name: exponential
