"""`ferrule doctor`: check this machine and a model, and suggest a fix for each problem."""

from ferrule.server.cli.doctor.report import run_diagnostics

__all__ = ["run_diagnostics"]
