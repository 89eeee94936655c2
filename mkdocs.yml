# `make docs` builds the site into build/site. `.venv/bin/mkdocs serve` previews it.
site_name: Fulgurite
site_description: Fused Triton ops and training recipes for PyTorch Lightning
site_dir: build/site
use_directory_urls: false # so that the built pages also open from disk
strict: true

hooks: [docs/mkdocs_hooks.py]
exclude_docs: mkdocs_hooks.py
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, plugin, recipes]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: README.md
  - Recipes:
      - Faces and other embeddings:
          - Training: face.md
          - Evaluation: evaluation.md
          - Models from elsewhere: face-models.md
          - Coming from arcface_torch: arcface-torch.md
      - Classification: classify.md
      - Detection from tags:
          - Training: wsddn.md
          - Data: detection-data.md
          - Drawn boxes: drawn-boxes.md
          - Region proposals: proposals.md
      - Your data:
          - Formats and limits: formats.md
          - Packing and aligning faces: pack.md
          - Leakage and chance levels: validation.md
      - Running:
          - Commands and settings: config.md
          - Checkpoints, logs and sweeps: tracking.md
          - Interruptions and failures: faults.md
          - Clusters: cluster.md
      - Using a model:
          - Predicting: predict.md
          - Naming faces: identify.md
          - Exporting to ONNX: export.md
      - A recipe of your own: own-recipe.md
  - Library:
      - Ops and backends: ops.md
      - Augmentation:
          - Augment: augment.md
          - Photos from files: photos.md
          - The Lightning callback: callback.md
          - Coming from other libraries: coming-from.md
      - Margin softmax:
          - Heads: margins.md
          - Millions of classes: scale.md
          - margin_softmax_loss: margin-softmax-loss.md
          - combined_margin: combined-margin.md
      - Other losses:
          - SVM: svm-loss.md
          - Smooth L1: smooth-l1-loss.md
          - CSCM box weights: cscm.md
      - IResNet and CUDA graphs: backbone.md
      - Metrics: metrics.md
      - RecordIO and face alignment: recordio.md
  - API reference:
      - fulgurite: reference/fulgurite.md
      - fulgurite.functional: reference/functional.md
      - fulgurite.models: reference/models.md
      - fulgurite.data: reference/data.md
      - fulgurite.recipes: reference/recipes.md
  - Benchmarks: benchmarks.md
  - Project:
      - Changelog: CHANGELOG.md
      - Architecture: architecture.md
      - Contributing: CONTRIBUTING.md

theme:
  name: material
  font: false # web fonts would be fetched from another site
  features: [navigation.tabs, navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } # GitHub's anchors

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/docs-source] # the hooks assemble the package there
          options:
            allow_inspection: false # read the source only, so that torch is never imported
            docstring_options: { warn_unknown_params: false, warn_missing_types: false } # "m1, m2: …" is one entry
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            inherited_members: [compute, logits, predict, release, update] # those of private base classes
            merge_init_into_class: true
            separate_signature: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
            show_symbol_type_toc: true
            signature_crossrefs: true
