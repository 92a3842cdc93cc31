"""Install the package into an image's Python, keeping the image's GPU libraries: python launch/install.py PACKAGE

It uses pip, because a NeMo image keeps torch outside its virtual environment, where uv does not look.
Nothing is imported to check it, because a build has no GPU driver.
"""

import json
import os
import pkgutil
import re
import subprocess
import sys
import tempfile
from importlib import metadata, util
from pathlib import Path

KEPT = re.compile(r"torch|torchvision|(pytorch.)?triton|transformer.engine.*|apex", re.IGNORECASE)
KEPT_MODULES = ("torch", "transformer_engine", "apex")


def survey() -> dict:
    """Of each library to keep: the version, and which files an import finds and when they were written."""
    names = {found.name for found in metadata.distributions() if KEPT.fullmatch(found.name or "")}
    origins = {name: spec.origin for name in KEPT_MODULES if (spec := util.find_spec(name)) and spec.origin}
    return {
        "versions": {name: metadata.version(name) for name in names},
        "files": {name: [origin, os.stat(origin).st_mtime_ns] for name, origin in origins.items()},
    }


def foreign_megatron() -> list[str]:
    """Parts of Megatron that an import would take from elsewhere than the megatron-core wheel."""
    wheel = metadata.distribution("megatron-core")
    home = Path(str(wheel.locate_file("megatron"))).resolve()
    if not any(str(file) == "megatron/core/__init__.py" for file in wheel.files or []) or not wheel.read_text("RECORD"):
        return [f"megatron-core {wheel.version} is a checkout, registered in {home.parent}"]
    # megatron is a namespace package, so a checkout later on the path still adds the parts that the wheel lacks.
    folders = [Path(folder) for folder in util.find_spec("megatron").submodule_search_locations]
    checkouts = [str(folder) for folder in folders if (folder / "core").is_dir()]
    parts = {"core", "training"} | {part.name for part in pkgutil.iter_modules(checkouts)}
    places = {part: spec and spec.origin for part in sorted(parts) for spec in [util.find_spec(f"megatron.{part}")]}
    return [
        f"megatron.{part} comes from {place}"
        for part, place in places.items()
        if not (place and Path(place).resolve().is_relative_to(home))
    ]


def in_new_python(function):
    """This process read its .pth files before the installation changed them."""
    code = "import json, runpy, sys; print(json.dumps(runpy.run_path(sys.argv[1])[sys.argv[2]]()))"
    output = subprocess.check_output([sys.executable, "-P", "-c", code, __file__, function.__name__], text=True)
    return json.loads(output.splitlines()[-1])


def pip(*words: str) -> None:
    # The image's own constraints may pin the very packages that have to change.
    env = {name: value for name, value in os.environ.items() if name != "PIP_CONSTRAINT"}
    if subprocess.run([sys.executable, "-m", "pip", *words], env=env).returncode:
        sys.exit(f"error: pip {words[0]} failed; if it names a conflict with the image's libraries, use a newer image")


def main(package: str) -> None:
    before = survey()
    if "torch" not in before["versions"]:
        sys.exit(f"error: {sys.executable} has no torch to keep; this is not the image's training environment")
    pip("uninstall", "--yes", "megatron-core")  # the image's is a checkout, even where its version would do
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as pins:
        pins.writelines(f"{name}=={version}\n" for name, version in before["versions"].items())
        pins.flush()
        pip("install", "--no-cache-dir", "--constraint", pins.name, package)

    after = in_new_python(survey)
    changed = {name for kind in before for name in before[kind] if after[kind].get(name) != before[kind][name]}
    if changed:
        sys.exit(f"error: the installation replaced the image's {', '.join(sorted(changed))}")
    if problems := in_new_python(foreign_megatron):
        sys.exit(f"error: another Megatron shadows the wheel: {'; '.join(problems)}")
    print("kept", ", ".join(f"{name} {version}" for name, version in sorted(before["versions"].items())))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python launch/install.py PACKAGE")
    main(sys.argv[1])
