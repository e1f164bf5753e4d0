site_name: gen-ensemble
site_description: Compile an NVTabular workflow and a recommender into a Triton model repository.
site_dir: build/site
strict: true
# Links then work when the site is opened from a disk.
use_directory_urls: false

theme:
  name: mkdocs
  # The theme would load it from another host.
  highlightjs: false

exclude_docs: |
  generate.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/start.md
      - tutorials/hugectr.md
      - tutorials/movielens.md
      - tutorials/pytorch.md
  - Guides:
      - guides/export.md
      - guides/retrieval.md
      - guides/cold-start.md
      - guides/features.md
      - guides/encoders.md
      - guides/tables.md
      - guides/live.md
      - guides/ranking.md
      - guides/predict.md
      - guides/evaluate.md
      - guides/explain.md
      - guides/explore.md
      - guides/training.md
      - guides/verify.md
      - guides/compare.md
      - guides/releases.md
      - guides/gateway.md
      - guides/ab-test.md
      - guides/speed.md
      - guides/deployment.md
      - guides/kubernetes.md
      - guides/vertex.md
      - guides/storage.md
      - guides/migrating.md
  - Reference:
      - reference/spec.md
      - reference/commands.md
      - reference/python.md
      - reference/requests.md
      - reference/files.md
      - reference/operators.md
      - reference/functions.md
      - reference/models.md
      - reference/hugectr.md
      - reference/tensorflow.md
      - reference/trees.md
      - reference/scikit-learn.md
      - reference/search.md
      - reference/benchmarks.md
      - reference/limits.md
      - reference/glossary.md
  - Internals:
      - internals/architecture.md
