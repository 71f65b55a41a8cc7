import sys

import pytest

from fusewright.cli.main import main


@pytest.fixture
def fusewright(monkeypatch, capsys):
    """Runs the command in this process, and returns its exit code, stdout and stderr."""

    def call(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["fusewright", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call
