# Factored second moments, at the schedule's learning rate.
name: adafactor
