"""LLaMA-Factory's defaults, and the reason why some of its options have no key."""

# LLaMA-Factory's defaults, where they differ from the harness's and affect the result.
DEFAULTS = {
    "learning_rate": 5e-5,
    "seed": 42,
    "freeze_trainable_layers": 2,
    "cutoff_len": 2048,
    "galore_scale": 2.0,
    "pissa_iter": 16,
    "temperature": 0.95,
    "top_p": 0.7,
    "top_k": 50,
}
EARLIER_DEFAULTS = {"cutoff_len": 1024, "galore_scale": 0.25, "pissa_iter": 4}
"""The defaults that were different in LLaMA-Factory 0.8.2."""

# The options that have no key, as glob patterns, by the reason.
UNMAPPED = {
    "It is always done where it applies": (
        "do_train do_eval plot_loss pissa_convert resize_vocab visual_inputs reward_model_type low_cpu_mem_usage "
        "use_fast_tokenizer ignore_pad_token_for_loss include_effective_tokens_per_second include_num_input_tokens_seen"
    ),
    "Examples are never padded, and never attend to each other. train.batch_size counts examples, not packs": (
        "packing neat_packing group_by_length"
    ),
    "The padding-free path chooses its own kernels": (
        "flash_attn enable_liger_kernel use_unsloth* use_v1_kernels use_reentrant_gc use_cache use_kv_cache"
    ),
    "Files are streamed into a cache, which follows their content": (
        "overwrite_cache tokenized_path streaming buffer_size preprocessing_* dataloader_* data_shared_file_system"
    ),
    "train.micro_batch_tokens bounds memory, in evaluation too": "per_device_eval_batch_size eval_accumulation_steps",
    "train.precision decides every dtype": "upcast_* fp8* bf16_full_eval fp16_full_eval",
    "A run is never overwritten. The same command resumes it, from the harness's own checkpoint": (
        "overwrite_output_dir resume_from_checkpoint save_only_model save_safetensors"
    ),
    "Sources are shuffled together. Give each a weight under data.sources": "mix_strategy interleave_probs",
    "The chat template decides that. model.chat_template takes a Jinja file": "tool_format split_special_tokens",
    "An example is truncated at its end, and dropped if no completion is left": "reserved_label_len",
    "New embeddings are initialised near the mean of the others": "new_special_tokens_config init_special_tokens",
    "No secret is stored. Set HF_TOKEN in the environment": "*_token",
    "Set HF_HOME in the environment": "cache_dir",
    "Name the adapter's own folder in model.adapters": "adapter_folder",
    "Runs are logged to W&B and to their folder, under that folder's name": (
        "run_name logging_dir logging_strategy logging_first_step *swanlab* print_param_status"
    ),
    "The engine and cluster settings control that": (
        "ddp_* ray_* use_ray resources_per_worker placement_strategy master_* fsdp_config local_rank offload_folder "
        "quantization_device_map"
    ),
    "train.profile_steps writes a trace": "enable_torch_profiler profile*",
    "eval.metrics scores greedy completions, and eval.lm_eval runs tasks": (
        "do_predict predict_with_generate compute_accuracy eval_num_beams eval_on_each_dataset"
    ),
    "Completions are sampled by temperature, top_p and top_k alone": (
        "do_sample num_beams max_length *_penalty skip_special_tokens"
    ),
    "model.image_processor takes the processor's own settings": "image_* crop_to_patches",
    "Video and audio are not read": "*video* audio_*",
    "That is for `harness export` and `harness chat`": "export_* infer_* vllm_* sglang_*",
    "The harness does not have that technique": (
        "rope_scaling shift_attn mixture_of_depths *apollo* oft_* module_dropout use_adam_mini use_dft_loss *asft* "
        "*eaft* pref_bco_weight ld_alpha neftune_noise_alpha label_smoothing_factor use_mca *hyper_parallel* "
        "use_kt kt_*"
    ),
}
