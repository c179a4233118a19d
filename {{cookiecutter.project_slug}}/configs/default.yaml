# The project's defaults. Flags and --config files override them, and
# `python train.py --help` lists every setting that could stand here.
{% set gpus = [cookiecutter.gpus_per_node | int, 1] | max -%}
{% set is_text = cookiecutter.task == "language_model" -%}
{% set is_pretrained = cookiecutter.task in ("text_classification", "seq2seq", "preference") -%}
{% set micro = 16 if is_text else 8 if cookiecutter.task == "preference" else 32 %}
{{ "steps: 300" if is_text else "epochs: 3" if is_pretrained else "epochs: 10" }}
seed: {{ cookiecutter.seed }}
batch_size: {{ micro * gpus * cookiecutter.nodes | int }}  # samples an update, over all processes
micro_batch_size: {{ micro }}  # samples a forward pass on one device
{%- if cookiecutter.parallel == "auto" and cookiecutter.task in ("text_classification", "seq2seq") %}
parallel: ddp  # under DataParallel, the model's own loss would be one for each GPU
{%- else %}
parallel: {{ cookiecutter.parallel }}
{%- endif %}
precision: {{ cookiecutter.precision }}
deterministic: {{ cookiecutter.deterministic | lower }}
weight_init: {{ cookiecutter.weight_init }}
{%- if cookiecutter.task == "diffusion" %}
ema_decay: 0.99  # for a long run, 0.999 or more
{%- endif %}

optimizer:
  name: {{ cookiecutter.optimizer }}
  lr: null  # the task picks one that suits the optimizer and the model
{%- if is_text %}
  betas: [0.9, 0.95]
{%- elif cookiecutter.task == "gan" %}
  betas: [0.5, 0.99]  # with more momentum, it oscillates
{%- endif %}

scheduler:
  name: {{ cookiecutter.scheduler }}

clip:
  mode: {{ cookiecutter.clip_mode }}
  threshold: null  # the mode's own

{% if cookiecutter.tracker != "none" -%}
tracker:
  name: {{ cookiecutter.tracker }}
  project: {{ cookiecutter.project_slug | quoted }}

{% endif -%}
task:
  name: {{ cookiecutter.task }}
{%- if cookiecutter.task == "classification" %}
  model: {{ cookiecutter.model | quoted }}
  pretrained: false
  data: null  # an image folder or a data set's name; null is a drawn sample
{%- elif is_text %}
  model: {{ cookiecutter.model | quoted }}
  context_length: 128
  data: null  # a file or a folder of text, records or tokens; null is Python's help texts
{%- elif is_pretrained %}
  model: {{ cookiecutter.model | quoted }}
  data: null  # a JSON Lines file; null is made-up data
{%- endif %}
