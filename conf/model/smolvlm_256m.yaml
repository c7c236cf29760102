# @package _global_
# An image takes up to 1,150 tokens; with +model.image_processor.do_image_splitting=false, 67.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  max_length: 4096
