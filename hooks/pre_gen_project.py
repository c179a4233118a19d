"""Rendering this docstring is the whole hook; local_extensions.py says why.

{{ cookiecutter | refuse_to_overwrite }}
{{ cookiecutter | check_answers }}
"""
