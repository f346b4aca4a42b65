site_name: instep
site_description: Write a training program once. Run it on one device or many machines, with the same numbers.
strict: true
validation:
  anchors: warn
  omitted_files: warn
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            heading_level: 3
            filters: ["!^_"]
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
nav:
  - Start: index.md
  - Training:
      - Choosing a strategy: strategies.md
      - Keras: keras.md
      - Custom loops: loops.md
      - Replicas and run: replicas.md
      - Variables: variables.md
      - Datasets: datasets.md
      - Text and tables: text.md
      - Verifying a program: verify.md
      - Testing: testing.md
  - Large models:
      - Sharding: sharding.md
      - Pipelines, long sequences and experts: parallelism.md
      - Planning: plan.md
      - Meshes and layouts: layouts.md
  - Clusters:
      - Launching: launch.md
      - Elastic jobs: elastic.md
      - Several machines: clusters.md
      - Failure and checkpoints: checkpoints.md
      - Object storage: storage.md
      - Parameter servers: servers.md
      - Ray: ray.md
  - Runners:
      - Training recipes: train.md
      - Language models: lm.md
      - Image data: images.md
      - Predicting: predict.md
      - Estimators: estimators.md
  - Migration: migration.md
  - Performance: performance.md
  - Limits: limits.md
  - Reference: reference.md
  - Inside:
      - Architecture: architecture.md
      - Kernels for the CPU: kernels.md
      - Working on instep: developing.md
