# `make docs` gathers the pages in build/pages, laid out as they are here, so that their links hold.
site_name: xpfit
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false
strict: true
validation:
  anchors: warn

theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - l2m4m:LaTeX2MathMLExtension # formulas as MathML, which needs no script
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options: {warn_unknown_params: false}
            filters: ["!^_", "!^(heavy_ball|prepared|powers|bind|build)$"]
            heading_level: 2
            inherited_members: [predict, score, partial_fit]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false

nav:
  - README.md
  - docs/tutorial.md
  - Fitting: [docs/data.md, docs/model.md, docs/solvers.md, docs/penalties.md, docs/accuracy.md]
  - Statistics: [docs/formulas.md, docs/inference.md, docs/windows.md]
  - At scale: [docs/sparse.md, docs/large-data.md, docs/backends.md, docs/gpu.md, docs/benchmarks.md]
  - Looking up: [docs/compatibility.md, docs/migrating.md, docs/reference.md, docs/api.md]
  - The project: [CHANGELOG.md, CONTRIBUTING.md]
