site_name: ocl_recur
site_description: Online continual learning on streams with recurring concepts
strict: true
use_directory_urls: false  # so that site/index.html opens with no server
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # which would come from the network
extra_css: [code.css, style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # the same anchors as GitHub's

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # the package is read, not imported
            docstring_style: numpy
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            extensions: [docs/hooks.py]
            heading_level: 3
            inherited_members: true
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - Tutorials:
      - tutorials/domains.md
      - tutorials/forgetting.md
      - tutorials/avalanche.md
      - tutorials/learner.md
  - Deep networks:
      - networks.md
      - images.md
      - avalanche.md
  - Tables and series:
      - python.md
      - data.md
      - commands.md
      - forecasting.md
      - entities.md
      - live.md
      - explanations.md
      - river.md
  - Experiments:
      - scenarios.md
      - metrics.md
      - report.md
      - sweeps.md
      - methods.md
      - neural-methods.md
  - Background:
      - pool.md
      - benchmarks.md
      - study.md
      - architecture.md
  - Reference:
      - glossary.md
      - reference/estimators.md
      - reference/streams.md
      - reference/metrics.md
      - reference/results.md
      - reference/avalanche.md
      - reference/methods.md
      - reference/extending.md
