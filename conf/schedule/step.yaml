# Times schedule.gamma every schedule.step_size steps.
name: step
