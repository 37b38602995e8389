# `make docs` builds the site into site/. The reference is read from the source, and nothing is imported or fetched.
site_name: tfrl
site_description: Reinforcement learning and contextual bandits, native to TensorFlow 2 and Keras 3
strict: true
use_directory_urls: false  # The site also opens from a disk.
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/site_links.py]
watch: [tfrl]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # A reader's browser would fetch them from another host.
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, toc.follow]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # The anchors that a code host makes.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            allow_inspection: false
            docstring_style: google
            extensions: [docs/site_policies.py]
            filters:
              - "!^_"
              # Members that only other parts of tfrl call. To show one would make it public.
              - "!^(beta_at|drawn_seed|fragment_shape|is_usual_batch|set_fields|updates_per_step)$"
              - "!^(check_callbacks|count_on_from|has_data|learn_from_the_start|running_callbacks)$"
              - "!^(explore_or_warm_up|grow_to|saved_spaces)$"
            group_by_category: false
            line_length: 90
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_root_heading: true
            show_source: false
            show_symbol_type_heading: true

nav:
  - Home:
      - index.md
      - installing.md
      - results.md
      - architecture.md
      - Changelog: source/CHANGELOG.md
  - Tutorials:
      - tutorials/simulator.md
      - tutorials/table.md
      - tutorials/live.md
  - Guides:
      - On a simulator:
          - training.md
          - algorithms.md
          - troubleshooting.md
          - comparing.md
          - constraints.md
          - goals-and-memory.md
          - re3.md
          - agents.md
      - From data:
          - offline.md
          - tables.md
          - estimates.md
          - bandits.md
          - bandit-models.md
          - live.md
      - Your own code:
          - keras.md
          - policies.md
          - own-loop.md
      - Running it:
          - command-line.md
          - storage.md
          - serving.md
          - performance.md
          - devices.md
          - scaling.md
      - From another library:
          - tf-agents.md
          - rllib.md
  - Reference:
      - reference/index.md
      - Classes and functions:
          - reference/algorithms.md
          - reference/policies.md
          - reference/models.md
          - reference/exploration.md
          - reference/losses.md
          - reference/environments.md
          - reference/callbacks.md
          - reference/data.md
          - reference/estimates.md
          - reference/bandits.md
          - reference/live.md
          - reference/errors.md
      - Listings:
          - config.md
          - reference/command-line.md
          - reference/metrics.md
          - reference/data-formats.md
          - reference/checkpoints.md
          - reference/exports.md
          - reference/batches.md
          - reference/keras.md
          - reference/loops.md
          - reference/replay.md
          - reference/multi-agent.md
          - reference/distributed.md
          - reference/rllib.md
          - reference/versions.md
