"""Python imports this at each start under `run`. It adds the kernels once torch is imported."""

import importlib.util
import sys


class AfterTorch:
    """Not at once, as train.py answers --help and takes signals before it imports torch."""

    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec("torch")
        import_torch = spec.loader.exec_module

        def import_with_kernels(module):
            import_torch(module)
            importlib.import_module("simulated_kernels").install()

        spec.loader.exec_module = import_with_kernels
        return spec


sys.meta_path.insert(0, AfterTorch())
sys.modules["triton"] = None  # so that libraries take it for missing, and do without
