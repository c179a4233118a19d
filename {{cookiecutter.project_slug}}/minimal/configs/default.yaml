# The answers that this project was generated with. Flags and --config files override them.
{% set gpus = [cookiecutter.gpus_per_node | int, 1] | max %}
seed: {{ cookiecutter.seed }}
batch_size: {{ 32 * [gpus * cookiecutter.nodes | int, 4] | max }}  # each device needs a micro-batch
micro_batch_size: 32
weight_init: {{ cookiecutter.weight_init }}
parallel: {{ cookiecutter.parallel }}
precision: {{ cookiecutter.precision }}
deterministic: {{ cookiecutter.deterministic | lower }}

task:
  model: {{ cookiecutter.model | quoted }}
  image_size: {{ 32 if cookiecutter.model == "resnet10t" else "null" }}

optimizer:
  name: {{ cookiecutter.optimizer }}
  lr: {{ 0.05 if cookiecutter.optimizer == "sgd" else 0.001 }}

scheduler:
  name: {{ cookiecutter.scheduler }}

clip:
  mode: {{ cookiecutter.clip_mode }}
