"""`megatron-rl examples`: the examples and the launch scripts, written out for editing."""

import argparse
from pathlib import Path

import megatron_rl
from megatron_rl.errors import UserError
from megatron_rl.runtime.command import Parser, mistakes_exit_2

_FOLDERS = ("examples", "launch")
_ENDINGS = (".py", ".sh", ".sbatch", ".yaml", ".jinja", ".md", "Dockerfile")  # not the data that examples write


def shipped_files() -> dict[Path, Path]:
    """Each file by its path in a checkout. setup.py copies the two folders into a wheel's package."""
    package = Path(megatron_rl.__file__).parent
    root = package / "shipped" if (package / "shipped").is_dir() else package.parent
    files = (path for folder in _FOLDERS for path in sorted((root / folder).rglob("*")))
    return {path.relative_to(root): path for path in files if path.name.endswith(_ENDINGS)}


def _parse() -> argparse.Namespace:
    parser = Parser("megatron-rl examples", description="Write the folders examples/ and launch/, as in a checkout.")
    parser.add_argument("folder", type=Path, nargs="?", default=".", metavar="DIR", help="where (default: here)")
    parser.add_argument("--force", action="store_true", help="replace files that differ")
    return parser.parse_args()


def main() -> None:
    with mistakes_exit_2():
        args = _parse()
        contents = {args.folder / name: path.read_bytes() for name, path in shipped_files().items()}
        differing = [path for path, content in contents.items() if path.exists() and path.read_bytes() != content]
        if differing and not args.force:
            others = f" and {len(differing) - 1} more differ" if len(differing) > 1 else " differs"
            raise UserError(f"{differing[0]}{others} from this release's; choose another folder, or pass --force")
        for path, content in contents.items():
            if path in differing or not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
                if content.startswith(b"#!"):  # not every installer keeps a file's mode
                    mode = path.stat().st_mode
                    path.chmod(mode | (mode & 0o444) >> 2)
        print(f"wrote {' and '.join(f'{args.folder / name}/' for name in _FOLDERS)}")
