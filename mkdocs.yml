site_name: cuprnn
site_description: Fast recurrent layers for NumPy and CuPy, built in or your own, tied to no framework

nav:
  - index.md
  - Using cuprnn:
      - shapes.md
      - training.md
      - cells.md
      - recurrences.md
      - layers.md
      - stacks.md
      - convert.md
      - pytorch.md
      - recipes.md
      - jax.md
      - porting.md
      - troubleshooting.md
      - limits.md
  - Reference:
      - equations.md
      - backends.md
      - cpu.md
      - performance.md
      - api.md
      - command.md
  - Internals:
      - architecture.md
      - kernels.md
      - scans.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            filters: ["!^_"]
            separate_signature: true
            show_root_heading: true
            show_source: false

validation:
  anchors: warn
