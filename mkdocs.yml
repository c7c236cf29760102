# `mkdocs serve` shows the manual as a site, and `mkdocs build --strict` writes it to site/. Both need the `docs` extra.
site_name: tuneharness
site_description: A fine-tuning harness for researchers who compare methods
use_directory_urls: false # so that the built pages also open from disk

theme:
  name: material
  font: false # the site loads nothing from other hosts
  icon:
    logo: material/tune
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight
    - toc.follow
extra:
  generator: false
extra_css:
  - site.css

plugins:
  - search:
      # Keys are also found by their parts: `lr` finds `optimizer.lr`.
      separator: '[\s\-,:=()\[\]/]+|\.(?!\d)'
      fields:
        title: { boost: 3 } # by default, any title with "stage" outranks the description of `stage.discount`
hooks:
  - scripts/site_hooks.py

markdown_extensions:
  - tables
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } # the anchors that GitHub makes
  - pymdownx.arithmatex:
      generic: true
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /repository/

nav:
  - Home: index.md
  - Tutorials:
      - Fine-tune on your file: tutorials/fine-tune.md
      - SFT and then DPO: tutorials/sft-then-dpo.md
      - Compare methods: tutorials/compare-methods.md
      - GRPO with your reward: tutorials/grpo.md
      - Train an agent: tutorials/agent.md
      - Distil a model: tutorials/distillation.md
      - A sweep on SLURM: tutorials/slurm-sweep.md
      - Write a method: tutorials/write-a-method.md
  - Guides:
      - Coming from TRL: guides/trl.md
      - Configuration: guides/configuration.md
      - Data and models:
          - Data: guides/data.md
          - Dataset formats: guides/formats.md
          - Conversations: guides/conversations.md
          - Models: guides/models.md
          - Vision-language models: guides/vision.md
          - Embedding models: guides/embeddings.md
      - Training:
          - Methods: guides/methods.md
          - Stages and losses: guides/stages.md
          - Distillation: guides/distillation.md
          - Pretraining: guides/pretraining.md
          - Training settings: guides/training.md
          - Evaluation: guides/evaluation.md
          - Plug-ins: guides/plugins.md
      - Reinforcement learning:
          - GRPO and PPO: guides/reinforcement.md
          - Objectives: guides/objectives.md
          - Agents: guides/agents.md
          - Sampling and vLLM: guides/sampling.md
      - Runs and sweeps:
          - Runs: guides/runs.md
          - Loggers: guides/loggers.md
          - Using a result: guides/results.md
          - Engines and large models: guides/engines.md
          - Comparing methods: guides/comparisons.md
          - Sweeps: guides/sweeps.md
          - Reports: guides/reports.md
          - SLURM clusters: guides/clusters.md
      - Migrating: guides/migrating.md
      - Troubleshooting: guides/troubleshooting.md
  - Concepts:
      - A training step: concepts/training-step.md
      - Batches and accumulation: concepts/batches.md
      - Packing: concepts/packing.md
      - Determinism and resume: concepts/determinism.md
      - Glossary: concepts/glossary.md
  - Reference:
      - Commands: reference/commands.md
      - Keys: reference/keys.md
      - Python API: reference/api.md
      - Run folder: reference/run-folder.md
      - Support table: reference/support.md
      - Model families: reference/models.md
      - What has been tested: reference/tested.md
  - Project:
      - Benchmarks: benchmarks.md
      - Development: development.md
      - Contributing: repository/CONTRIBUTING.md
      - Changelog: repository/CHANGELOG.md
