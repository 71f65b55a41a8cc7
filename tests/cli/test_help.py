import subprocess
import sys

from fusewright import __version__

EVERY_HELP = """
import sys
from typer.main import get_command
from fusewright.cli.main import app

def paths(command, *path):
    yield path
    for name, inner in getattr(command, "commands", {}).items():
        yield from paths(inner, *path, name)

for path in paths(get_command(app)):
    app([*path, "--help"], prog_name="fusewright", standalone_mode=False)
heavy = {"torch", "transformers", "triton", "numpy", "jinja2", "rich.markdown"} & set(sys.modules)
sys.exit(f"--help imports {heavy}" if heavy else 0)
"""


def test_no_help_imports_a_heavy_library():
    done = subprocess.run([sys.executable, "-c", EVERY_HELP], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    for command in ("[OPTIONS]", "run", "explain", "bench model"):
        assert f"Usage: fusewright {command} " in done.stdout


def test_version(fusewright):
    assert fusewright("--version") == (0, f"{__version__}\n", "")
