"""With this folder on PYTHONPATH, a process finds Transformer Engine, and gets the stand-in once it imports that."""

import os
import sys


class _BeforeThePyTorchPart:
    def find_spec(self, name, path=None, target=None):
        if name == "transformer_engine.pytorch":
            from tests.te_on_cpu.host import adapt

            sys.meta_path.remove(self)
            adapt()


os.environ["NVTE_PROJECT_BUILDING"] = "1"  # with this, the package loads none of NVIDIA's libraries
os.environ["TRITON_INTERPRET"] = "1"  # for its kernels that permute tokens for the experts
sys.path.append(os.path.join(sys.prefix, "transformer-engine"))  # where scripts/setup.sh puts it
sys.meta_path.insert(0, _BeforeThePyTorchPart())
