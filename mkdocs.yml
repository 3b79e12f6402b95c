site_name: fastvqa
site_dir: build/site
strict: true
use_directory_urls: false  # so that the links also work in a site that is opened from the disk
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/site_hooks.py]
extra_css: [site.css]

theme:
  name: material
  font: false  # the reader's own fonts, so that nothing loads from another host
  features: [content.code.copy, navigation.footer, navigation.tabs, toc.integrate]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., kernels]
          options:
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            filters: ["!^_", "^__call__$", "!^extra_repr$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/photos.md
      - tutorials/operators.md
  - How-to guides:
      - how-to/install.md
      - how-to/prepare.md
      - how-to/images.md
      - how-to/public-data.md
      - how-to/train.md
      - how-to/few-labels.md
      - how-to/backbones.md
      - how-to/compare.md
      - how-to/reproduce.md
      - how-to/predict.md
      - how-to/recalibrate.md
      - how-to/other-models.md
      - how-to/export.md
      - how-to/serve.md
      - how-to/swap-a-loss.md
      - how-to/shard.md
      - how-to/tensors.md
      - how-to/extend.md
      - how-to/contribute.md
      - how-to/upgrade.md
  - Explanations:
      - explanation/rmlvqa.md
      - explanation/glen.md
      - explanation/model.md
      - explanation/confidence.md
      - explanation/guarantee.md
      - explanation/groups.md
      - explanation/privacy.md
      - explanation/architecture.md
  - Benchmarks:
      - benchmarks/accuracy.md
      - benchmarks/confidence.md
      - benchmarks/speed.md
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/input.md
      - reference/output.md
      - reference/metrics.md
      - reference/python.md
      - reference/classes.md
      - reference/operators.md
      - reference/timings.md
  - Changelog: CHANGELOG.md
