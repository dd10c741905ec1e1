"""Text in; findings, verdict and repairs out. No I/O and no clock."""
