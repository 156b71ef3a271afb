site_name: input_pipeline
theme: readthedocs
strict: true
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
markdown_extensions:
  - toc: {permalink: true}
nav:
  - index.md
  - tutorial.md
  - Recipes:
      - recipes/gcs.md
      - recipes/mixing.md
      - recipes/chats.md
      - recipes/tools.md
      - recipes/dpo.md
      - recipes/grpo.md
      - recipes/code.md
      - recipes/weights.md
      - recipes/images.md
      - recipes/resizing.md
      - recipes/bad-batch.md
      - recipes/campaign.md
      - recipes/steering.md
      - recipes/flax.md
      - recipes/keras.md
  - Running a job:
      - maxtext.md
      - maxtext-data.md
      - tunix.md
      - tpu.md
      - slow-loader.md
      - past-runs.md
      - preparing.md
  - Reference:
      - api.md
      - keys.md
      - commands.md
      - configuration.md
      - tokenizers.md
      - formats.md
      - storage.md
      - long-records.md
      - selection.md
      - mixtures.md
      - fine-tuning.md
      - prompts.md
      - tasks.md
      - checkpoints.md
  - Inside:
      - design.md
      - benchmarks.md
