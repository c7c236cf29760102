# Warm up, then fall with the inverse square root of the step.
name: noam
