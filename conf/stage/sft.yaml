# Cross-entropy on the assistant's replies.
name: sft
