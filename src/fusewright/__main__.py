"""`python -m fusewright`, for where the console script is not on the path."""

from fusewright.cli.main import app

app(prog_name="fusewright")
