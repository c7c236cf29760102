"""What a launch of a sweep will do with each run, and the checks that come before it."""
