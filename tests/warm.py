"""Imported by the process that runs are forked from, to spare each of them some of Megatron's start-up.

Megatron parses its own source for each flag's help, and writes each argument to TensorBoard as an event of its own.
"""

import argparse

from megatron.training import training
from megatron.training.argument_utils import ArgumentGroupFactory
from megatron.training.arguments import add_megatron_arguments

_parse, _known = ArgumentGroupFactory._get_field_docstrings, {}


def _parse_once(factory, config):
    if config not in _known:
        _known[config] = _parse(factory, config)
    return _known[config]


ArgumentGroupFactory._get_field_docstrings = _parse_once
add_megatron_arguments(argparse.ArgumentParser())
training.write_args_to_tensorboard = lambda: None
