# The project's defaults. Flags and --config files override them, and
# `python train.py --help` lists every setting that could stand here.
{% set gpus = [cookiecutter.gpus_per_node | int, 1] | max %}
epochs: 10
seed: {{ cookiecutter.seed }}
batch_size: {{ 32 * gpus * cookiecutter.nodes | int }}  # samples an update, over all processes
micro_batch_size: 32  # samples a forward pass on one device
parallel: {{ cookiecutter.parallel }}
precision: {{ cookiecutter.precision }}
deterministic: {{ cookiecutter.deterministic | lower }}
weight_init: {{ cookiecutter.weight_init }}

optimizer:
  name: {{ cookiecutter.optimizer }}
  lr: null  # the task picks one that suits the optimizer and the model

scheduler:
  name: {{ cookiecutter.scheduler }}

clip:
  mode: {{ cookiecutter.clip_mode }}
  threshold: null  # the mode's own

task:
  name: {{ cookiecutter.task }}
  model: {{ cookiecutter.model | quoted }}
  pretrained: false
  data: null  # an image folder or a data set's name; null is a drawn sample
