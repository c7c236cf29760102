# Preferences: Anthropic's helpfulness comparisons, as Human/Assistant transcripts.
path: Anthropic/hh-rlhf
config: helpful-base
eval_split: test
on_invalid: skip
