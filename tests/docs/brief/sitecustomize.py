"""Cuts every run short, in each Python that has this folder on its path.

A command's own limits are checked as ever, and then replaced by STEPS more steps. That is done where configs
are made, so that it holds alike for commands, `mqrl.train`, files and the Procfile.
"""

import sys
from importlib.machinery import PathFinder

STEPS = 2000


def briefly(revise):
    def revise_briefly(target, overrides, stored, **options):
        revise(target, overrides, stored, **options)
        steps = STEPS + ((stored.config.stop.steps or 0) if stored else 0)
        limits = {"stop.steps": steps, "stop.minutes": None, "stop.target_return": None}
        return revise(target, {**overrides, **limits}, stored, **options)

    return revise_briefly


class OnImport:
    """Importing the module here instead would slow every process, and hide what a page forgot to import."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name != "mqrl.fleet.revising":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def exec_module(module):
            execute(module)
            module.revise = briefly(module.revise)

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, OnImport)
