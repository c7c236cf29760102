# Preferences: UltraFeedback, by OpenBMB, made into pairs by Hugging Face H4.
path: HuggingFaceH4/ultrafeedback_binarized
split: train_prefs
eval_split: test_prefs
on_invalid: skip
