# A language model joined to a vision tower. Set name, vision_tower and connector to choose the three.
name: HuggingFaceTB/SmolLM2-135M-Instruct
vision_tower: auto
