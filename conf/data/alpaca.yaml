# Instructions: Stanford Alpaca. A few rows have an empty output.
path: tatsu-lab/alpaca
on_invalid: skip
