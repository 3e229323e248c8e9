"""Running the command line in the test's own process."""

import json
import shlex

import pytest

from offline_eval.cli import main


def runner(capsys, *leading):
    """A function that runs a command line after the `leading` words, and expects this status.

    It returns the one line of an error, or else the output, which it parses if it is JSON.
    """

    def run(command, status=0):
        with pytest.raises(SystemExit) as stop:
            main([*leading, *shlex.split(command)])
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        if status == 1:
            assert (out, err.count("\n")) == ("", 1)
        if status:
            return err
        return json.loads(out, parse_constant=pytest.fail) if "--json" in command else out

    return run
