"""`python -m opnet`, which is also what torchrun starts."""

from opnet.cli import app

if __name__ == "__main__":
    app(prog_name="opnet")
