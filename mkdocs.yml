# `mkdocs serve` shows the manual, and `mkdocs build` writes it to site/.
site_name: Lockstep
site_description: A distributed LLM inference engine that gives the same bits on every layout
strict: true
use_directory_urls: false # So that site/index.html also works without a web server.
hooks: [scripts/site_pages.py]

theme:
  name: material
  font: false # It would come from another site.
  features: [content.code.copy, navigation.footer, navigation.sections]

# These only highlight code and show a block's title. The pages are plain Markdown.
markdown_extensions: [pymdownx.highlight, pymdownx.superfences]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - First steps: index.md
  - Guides:
      - guides/batch-jobs.md
      - guides/serving.md
      - guides/python.md
      - guides/agents.md
      - guides/training.md
      - guides/trl.md
      - guides/align.md
      - guides/training-over-http.md
      - guides/verl.md
      - guides/slime.md
      - guides/porting.md
      - guides/lora.md
      - guides/images.md
      - guides/experts.md
      - guides/speculation.md
      - guides/structured-output.md
      - guides/multi-host.md
      - guides/ray.md
      - guides/gpus.md
      - guides/cpp-library.md
      - guides/process-groups.md
      - guides/writing-a-backend.md
      - guides/writing-a-platform.md
  - Reference:
      - reference/glossary.md
      - reference/cli.md
      - reference/options.md
      - reference/sampling.md
      - reference/structured-output.md
      - reference/batch-files.md
      - reference/server.md
      - reference/python.md
      - reference/async-llm.md
      - reference/verl.md
      - reference/verl-engine.md
      - reference/align.md
      - reference/weight-updates.md
      - reference/broadcasts.md
      - reference/models.md
      - reference/caches.md
      - reference/quantization.md
      - reference/hub.md
      - reference/tokenizers.md
      - reference/agents.md
      - reference/lora.md
      - reference/images.md
      - reference/layouts.md
      - reference/experts.md
      - reference/process-groups.md
      - reference/cuda.md
      - reference/gpu-check.md
      - reference/torch-plugin.md
      - reference/plugins.md
  - The project:
      - architecture.md
      - performance.md
      - CONTRIBUTING.md
      - CHANGELOG.md
